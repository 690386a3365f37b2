// Calls to the server, and what the tab remembers about it.

/** From this file's own address, so that it holds under any prefix and behind any proxy. */
const ROOT = new URL("../..", import.meta.url);
const READ_TIMEOUT_MS = 8000;

export const urlOf = (path) => new URL(`.${path}`, ROOT).href;

// Several servers may share an origin, each under its own prefix.
const storageName = (name) => `tensorgate ${ROOT.pathname} ${name}`;

export function recall(name) {
  try {
    return sessionStorage.getItem(storageName(name));
  } catch {
    return null;
  }
}

/** Keep `value` across reloads, or forget it if null. False if storage is full or turned off. */
export function remember(name, value) {
  try {
    sessionStorage.removeItem(storageName(name));
    if (value !== null) sessionStorage.setItem(storageName(name), value);
    return true;
  } catch {
    return value === null;
  }
}

export function forgetAll() {
  try {
    const ours = Object.keys(sessionStorage).filter((name) => name.startsWith(storageName("")));
    for (const name of ours) sessionStorage.removeItem(name);
  } catch {
    // Storage is turned off, so it holds nothing.
  }
}

let key = recall("key");

export const hasKey = () => key !== null;

export function setKey(value) {
  key = value;
  remember("key", value);
}

function keyHeader() {
  if (key === null) return {};
  // A header is bytes, and the server compares a key's UTF-8.
  return { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` };
}

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** Throws Refusal if the answer is an error. */
async function get(url, signal) {
  const response = await fetch(url, { headers: keyHeader(), signal });
  if (response.ok) return response.json();
  const { error } = await response.json().catch(() => ({})); // A proxy's errors are not JSON.
  throw new Refusal(response.status, error ?? `the answer was status ${response.status}`);
}

/** One of the console's own documents. */
export function read(name, query) {
  const url = urlOf(`/ui/api/${name}?${new URLSearchParams(query)}`);
  return get(url, AbortSignal.timeout(READ_TIMEOUT_MS));
}

/** In on-demand mode, asking for a model's metadata loads it. That may take any time. */
export const loadOnDemand = (name) => get(urlOf(`/v2/models/${encodeURIComponent(name)}`));

export function post(path, body, signal) {
  const headers = { "Content-Type": "application/json", "Server-Timing": "1", ...keyHeader() };
  return fetch(urlOf(path), { method: "POST", headers, body, signal });
}
