// Sends a request, and shows its reply as it arrives.

import { post } from "../api.js";
import { byId, html, setText } from "../dom.js";
import { layOut, tokensOf } from "../json.js";
import { duration, size } from "../units.js";

// Laying out more would stall the page. The download has all of it.
const MOST_SHOWN = 64 * 1024;

function kindOf(piece, next) {
  if (piece.startsWith('"')) return next === ":" ? "key" : "string";
  return /^-?[a-zA-Z]/.test(piece) ? "word" : null;
}

function highlighted(json) {
  const fragment = new DocumentFragment();
  let plain = "";
  layOut(tokensOf(json)).forEach((piece, index, pieces) => {
    const kind = kindOf(piece, pieces[index + 1]);
    if (kind) fragment.append(plain, html("span", { class: kind }, piece));
    plain = kind ? "" : plain + piece;
  });
  fragment.append(plain);
  return fragment;
}

function pane({ status = [], content = "", note = "", file = null }) {
  const link = byId("download");
  byId("reply-status").replaceChildren(...status);
  byId("reply").replaceChildren(content);
  byId("reply").scrollTop = 0;
  setText(byId("reply-note"), note);
  URL.revokeObjectURL(link.href);
  link.hidden = !file;
  if (file) Object.assign(link, { href: URL.createObjectURL(file), download: file.name });
}

const badge = (tone, text) => html("span", { class: `state ${tone}` }, text);

const statusBadge = ({ ok, status, statusText }) =>
  badge(ok ? "good" : "bad", `${status} ${statusText}`.trim());

/** Everything up to the end of the reply, or up to whatever broke it off. */
async function receive(response, onText) {
  const jsonLength = response.headers.get("Inference-Header-Content-Length");
  const shown = Math.min(MOST_SHOWN, jsonLength ?? Infinity);
  const decoder = new TextDecoder();
  const received = { chunks: [], bytes: 0, text: "", shown, jsonLength, isWhole: true };
  const reader = response.body.getReader();
  try {
    for (let chunk; (chunk = (await reader.read()).value); received.bytes += chunk.length) {
      received.chunks.push(chunk);
      if (received.bytes >= shown) continue;
      const text = decoder.decode(chunk.subarray(0, shown - received.bytes), { stream: true });
      received.text += text;
      onText(text);
    }
  } catch {
    received.isWhole = false;
  }
  return received;
}

function noteOn({ bytes, shown, jsonLength, isWhole }) {
  if (!isWhole) return "The reply was broken off before its end.";
  if (bytes <= shown) return "";
  if (shown === Number(jsonLength)) {
    return `${size(bytes - shown)} of binary tensors follow. The download has them.`;
  }
  return `These are the first ${size(shown)}. The download has the whole reply.`;
}

async function exchange(path, body, signal, show) {
  const startedAt = performance.now();
  const response = await post(path, body, signal);
  const type = response.headers.get("Content-Type") ?? "";
  const isStream = type.startsWith("text/event-stream");
  const events = new Text();
  if (isStream) show({ status: [statusBadge(response), "Streaming"], content: events });
  const received = await receive(response, (text) => events.appendData(text));
  const seconds = (performance.now() - startedAt) / 1000;
  const isJson = type.startsWith("application/json");
  const facts = [duration(seconds), size(received.bytes)].map((fact) => html("span", {}, fact));
  show({
    status: [statusBadge(response), ...facts],
    content: isJson || received.jsonLength ? highlighted(received.text) : received.text,
    note: noteOn(received),
    file: new File(received.chunks, isJson ? "reply.json" : isStream ? "reply.txt" : "reply.bin", {
      type: "application/octet-stream",
    }),
  });
}

let latest = null;

export const isSending = () => Boolean(latest && !latest.signal.aborted);
export const cancel = () => latest?.abort();

export function clearReply() {
  cancel();
  latest = null;
  const hint = html("span", { class: "quiet" }, "Send the request to see the model's answer.");
  pane({ status: ["Reply"], content: hint });
}

export async function send(path, body) {
  cancel();
  const mine = (latest = new AbortController());
  const show = (parts) => latest === mine && pane(parts);
  show({ status: [badge("busy", "Waiting")] });
  try {
    await exchange(path, body, mine.signal, show);
  } catch (error) {
    const content = `The server did not answer, or closed the connection (${error.message}).`;
    if (mine.signal.aborted) show({ status: [badge("idle", "Cancelled")] });
    else show({ status: [badge("bad", "No reply")], content });
  }
  mine.abort();
}
