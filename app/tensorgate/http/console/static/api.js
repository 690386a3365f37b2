// Calls to the server, and what the tab remembers about it.

/** From this file's own address, so that it holds under any prefix and behind any proxy. */
const ROOT = new URL("../..", import.meta.url);
const PATIENCE_MS = 8000;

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

/** One of the console's own documents. Throws Refusal if the answer is an error. */
export async function read(name, query = {}) {
  const url = new URL(urlOf(`/ui/api/${name}`));
  url.search = new URLSearchParams(query);
  const signal = AbortSignal.timeout(PATIENCE_MS);
  const response = await fetch(url, { headers: keyHeader(), signal });
  if (response.ok) return response.json();
  const { error } = await response.json().catch(() => ({})); // A proxy's errors are not JSON.
  throw new Refusal(response.status, error ?? `the answer was status ${response.status}`);
}

export function post(path, body, signal) {
  const headers = { "Content-Type": "application/json", ...keyHeader() };
  return fetch(urlOf(path), { method: "POST", headers, body, signal });
}
