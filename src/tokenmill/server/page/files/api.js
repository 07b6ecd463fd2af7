// The server's routes. Paths are relative, so that the page works under a prefix or a proxy.

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function call(path, key, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new Refusal(body.error?.message ?? `The server answered ${response.status}.`, response.status);
}

export async function listModels(key) {
  const { data } = await (await call("v1/models", key)).json();
  return data.map((model) => model.id);
}

/** The chunks of a streamed chat completion. */
export async function* complete(request, key, signal) {
  const body = JSON.stringify({ ...request, stream: true, return_progress: true });
  const response = await call("v1/chat/completions", key, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Refusal(chunk.error.message);
      yield chunk;
    }
  }
  throw new Refusal("The connection closed before the answer ended.");
}

/** Our record of a message, in OpenAI's shape. */
export function toWire({ role, text, reasoning, images = [] }) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  const content = parts.length ? [...parts, { type: "text", text }] : text;
  return { role, content, reasoning_content: reasoning || undefined };
}
