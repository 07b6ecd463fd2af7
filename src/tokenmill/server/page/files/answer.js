// Asks for one answer, and fills a message with it as it comes.

import { complete, Refusal, toWire } from "./api.js";
import * as settings from "./settings.js";

const count = (number) => number.toLocaleString("en");

function summary({ cache_n, prompt_n, predicted_n, predicted_per_second }, finish) {
  return [
    `${count(predicted_n)} tokens${finish === "length" ? ", cut off at the limit" : ""}`,
    `${(predicted_per_second ?? 0).toFixed(1)} tokens/s`,
    `${count(cache_n)} of ${count(cache_n + prompt_n)} prompt tokens cached`,
  ].join(" · ");
}

/** `onChange` gets the share of the prompt that is read, while that is going on. */
export async function answer(message, history, model, signal, onChange) {
  const system = settings.get("system").trim() ? [{ role: "system", text: settings.get("system") }] : [];
  const request = { model, messages: [...system, ...history].map(toWire), ...settings.sampling() };
  let finish;
  try {
    for await (const { choices, prompt_progress: read, timings } of complete(request, settings.get("key"), signal)) {
      message.text += choices[0]?.delta.content ?? "";
      message.reasoning += choices[0]?.delta.reasoning_content ?? "";
      finish ??= choices[0]?.finish_reason;
      if (read) message.status = `Reading the prompt: ${count(read.processed)} of ${count(read.total)} tokens`;
      else message.status = timings ? summary(timings, finish) : "";
      onChange(read && read.processed / read.total);
    }
  } catch (error) {
    message.status = signal.aborted ? "Stopped" : "";
    if (signal.aborted) return;
    message.error = error instanceof Refusal ? error.message : "The server cannot be reached. Is it running?";
    if (error.status !== 401) return;
    message.error = "This server needs its API key. Enter it in Settings, and then regenerate.";
    settings.open("key");
  }
}
