// Requests to the server: the token, timeouts, cancellation, and errors in plain words.

const TIMEOUT_SECONDS = 30;
const TOKEN_KEY = "kinrec-token";

let controller = new AbortController();

export class RequestError extends Error {
  /** `field` is the request field that the server rejected, if any. */
  constructor(message, status, field) {
    super(message);
    Object.assign(this, { status, field });
  }
}

/** The token lasts until the tab is closed. */
export const setToken = (token) => sessionStorage.setItem(TOKEN_KEY, token);
export const getToken = () => sessionStorage.getItem(TOKEN_KEY);

/** Rejects every pending request with an AbortError, so that no stale response is rendered. */
export function cancelRequests() {
  controller.abort();
  controller = new AbortController();
}

export const getJson = (path, query = {}) => requestJson(`${path}?${new URLSearchParams(query)}`);

export const postJson = (path, body) =>
  requestJson(path, { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body) });

/** Returns the `status` and `text` of any response. It throws a RequestError if none arrives. */
export async function sendRequest(url, options = {}) {
  const { signal } = controller;
  try {
    const response = await fetch(url, {
      ...options,
      headers: { ...options.headers, ...buildAuthorizationHeader() },
      signal: AbortSignal.any([signal, AbortSignal.timeout(TIMEOUT_SECONDS * 1000)]),
    });
    return { status: response.status, text: await response.text() };
  } catch (error) {
    if (error.name !== "TimeoutError") throw new RequestError("The server cannot be reached.");
    throw new RequestError(`The server did not respond within ${TIMEOUT_SECONDS} seconds.`);
  } finally {
    signal.throwIfAborted();
  }
}

/** Returns undefined for invalid JSON. An integer above 2^53 becomes a string, as it would lose its last digits. */
export function parseJson(text) {
  try {
    return JSON.parse(text, (_, value, context) =>
      typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER ? (context?.source ?? value) : value,
    );
  } catch {
    return undefined;
  }
}

async function requestJson(url, options) {
  const { status, text } = await sendRequest(url, options);
  const body = parseJson(text);
  if (status === 200 && body) return body;
  if (status === 401) dispatchEvent(new Event("unauthorized"));
  const error = body?.detail?.[0];
  throw new RequestError(
    error?.msg ?? `The server sent an unexpected response (status ${status}).`,
    status,
    error?.loc?.[1],
  );
}

function buildAuthorizationHeader() {
  const token = getToken();
  // A header value is a string of bytes, and the server expects UTF-8.
  return token ? { authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}` } : {};
}
