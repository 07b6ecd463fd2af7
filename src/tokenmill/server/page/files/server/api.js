// The server's routes. Paths are relative, so that the page works under a prefix or a proxy.

import * as settings from "../data/settings.js";

/**
 * @typedef {object} Chunk
 * @property {{delta: {content?: string, reasoning_content?: string}, finish_reason?: string}[]} choices
 * @property {{total: number, processed: number}} [prompt_progress]
 * @property {Record<"cache_n" | "prompt_n" | "predicted_n" | "predicted_per_second", number>} [timings]
 */
/** @typedef {{id: string, capabilities: string[], status: {value: string}, meta?: {n_ctx?: number}}} Listed */

/** The server answered with an error. */
export class Refusal extends Error {
  /**
   * @param {number} status
   * @param {{message?: string, n_prompt_tokens?: number, n_ctx?: number}} [body]
   */
  constructor(status, body = {}) {
    super(body.message ?? `The server answered with status ${status}.`);
    this.status = status;
    /** These two are set if the prompt is too long. */
    this.promptTokens = body.n_prompt_tokens;
    this.contextSize = body.n_ctx;
    // Such as `messages[2].content[0] ('notes.txt'): this is a binary file`.
    const place = /^messages\[(\d+)\](?:\.content\[(\d+)\])?\S*?(?: \(['"].*?\))?:? (.*)/s.exec(
      this.message,
    );
    /** The numbers of the message, and of its part, that are at fault. */
    this.part = place?.[2] ? [Number(place[1]), Number(place[2])] : undefined;
    /** Without the place in the request, which means nothing to a reader. */
    this.reason = place?.[3] ?? this.message;
  }
}

/** There is no answer, or it broke off. */
export class Unreachable extends Error {}

const unreachable = () => Promise.reject(new Unreachable());

/** @type {(path: string, options?: RequestInit) => Promise<Response>} */
async function call(path, options = {}) {
  const headers = new Headers({ "Content-Type": "application/json" });
  // A header holds bytes. As UTF-8, any key reaches the server, which says whether it is right.
  const key = new TextEncoder().encode(settings.get("key").trim());
  if (key.length) headers.set("Authorization", `Bearer ${String.fromCharCode(...key)}`);
  const response = await fetch(path, { ...options, headers }).catch(unreachable);
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(response.status, body?.error);
}

/** @returns {Promise<Listed[]>} */
export const listModels = async () => (await (await call("v1/models")).json()).data;

/**
 * The chunks of a streamed chat completion.
 * @param {object} request
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<Chunk>}
 */
export async function* complete(request, signal) {
  // The page leaves old turns out itself, and shows which, so the server must not leave out others.
  const options = { stream: true, return_progress: true, timings_per_token: true, truncate: false };
  const body = JSON.stringify({ ...request, ...options });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  if (!response.body) throw new Unreachable();
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  try {
    for (let rest = ""; ;) {
      const { done, value } = await reader.read().catch(unreachable);
      if (done) throw new Unreachable();
      const lines = (rest + value).split("\n");
      rest = lines.pop() ?? "";
      for (const line of lines.filter((each) => each.startsWith("data: "))) {
        if (line === "data: [DONE]") return;
        const chunk = JSON.parse(line.slice("data: ".length));
        if (chunk.error) throw new Refusal(chunk.error.code, chunk.error);
        yield chunk;
      }
    }
  } finally {
    reader.cancel().catch(() => {}); // If the caller left early, this ends the server's work.
  }
}
