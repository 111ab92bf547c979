// The page's requests to the server, and the API key that they carry.

// This file is at page/api.js, so this is the server's root even behind a proxy's path prefix.
const ROOT = new URL("..", import.meta.url);
const KEY_ITEM = `api-key ${ROOT.pathname}`;
const STATS_TIMEOUT_MILLISECONDS = 10_000;

let apiKey = "";
try {
  apiKey = sessionStorage.getItem(KEY_ITEM) ?? "";
} catch {
  // The browser forbids storage.
}

/** An error whose message is meant for the user. It has a `status` if the server refused the request. */
export class ApiError extends Error {
  constructor(message, status = null) {
    super(message);
    this.status = status;
  }
}

/** Returns whether the user has given an API key. */
export function hasApiKey() {
  return apiKey !== "";
}

/** Sets the API key for all later requests. It is kept until the tab closes. */
export function setApiKey(key) {
  apiKey = key;
  try {
    sessionStorage.setItem(KEY_ITEM, key);
  } catch {
    // The browser forbids storage, so the key lasts until the page is reloaded.
  }
}

/** Returns the reply of `GET /stats`. */
export async function fetchStats() {
  const response = await request("stats", { signal: AbortSignal.timeout(STATS_TIMEOUT_MILLISECONDS) });
  return response.json();
}

/** Sends a chat request with these fields, and yields the one choice of each chunk of its reply. */
export async function* streamChat(fields, signal) {
  const body = JSON.stringify({ model: "page", stream: true, return_token_ids: true, ...fields });
  const response = await request("v1/chat/completions", { method: "POST", body, signal });
  for await (const data of serverSentEvents(response)) {
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new ApiError(chunk.error.message);
    yield* chunk.choices;
  }
  throw new ApiError("The connection to the server was lost before the reply was complete.");
}

/** Returns the response to a request that succeeds, and throws an `ApiError` for any other. */
async function request(path, options) {
  const headers = { "Content-Type": "application/json" };
  // A header holds bytes, and the server expects those of UTF-8.
  if (apiKey) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(apiKey))}`;

  const response = await fetch(new URL(path, ROOT), { headers, cache: "no-store", ...options }).catch(() => null);
  if (response === null) throw new ApiError("The server cannot be reached.");
  if (response.ok) return response;

  if (response.status === 401) throw new ApiError("The server needs its API key. Enter it at the top.", 401);
  const problem = await response.json().catch(() => null); // a proxy's error may not be JSON
  throw new ApiError(problem?.message ?? `The server answered with status ${response.status}.`, response.status);
}

/** Yields the data of each server-sent event, until the stream ends or breaks. */
async function* serverSentEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const events = (unfinished + value).split("\n\n");
    unfinished = events.pop();
    for (const event of events) {
      if (event.startsWith("data: ")) yield event.slice("data: ".length);
    }
  }
}
