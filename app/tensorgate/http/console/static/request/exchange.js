// Sends a request, and reads its reply into the pane.

import { post } from "../api.js";
import { byId, html, onClick } from "../dom.js";
import { duration, size } from "../units.js";
import { Events } from "./events.js";
import {
  MOST_SHOWN,
  badge,
  errorIn,
  growContent,
  highlighted,
  showContent,
  showFrame,
} from "./reply.js";

/** The request whose reply the pane shows. It is aborted once it has ended. */
let latest = null;

/** Everything up to the end of the reply, or up to whatever broke it off. */
async function receive(response, onBytes = () => {}) {
  const [reader, chunks] = [response.body.getReader(), []];
  try {
    for (let chunk; (chunk = (await reader.read()).value); onBytes(chunk)) chunks.push(chunk);
  } catch {
    return { body: new Blob(chunks), isWhole: false };
  }
  return { body: new Blob(chunks), isWhole: true };
}

const fileOf = (body, name) => new File([body], name, { type: "application/octet-stream" });

function versionOf({ headers }) {
  return headers.has("X-Model-Version") && `version ${headers.get("X-Model-Version")}`;
}

async function readEvents(response, isCurrent) {
  const events = new Events();
  const frame = () => ({ facts: [events.summary], error: events.error, note: events.note });
  const showProgress = () => {
    const status = [badge("busy", "Streaming"), versionOf(response), events.summary];
    showFrame({ ...frame(), status });
  };
  showProgress();
  const { body, isWhole } = await receive(response, (bytes) => {
    if (!isCurrent()) return;
    events.add(bytes);
    growContent(showProgress);
  });
  return { ...frame(), isWhole, file: fileOf(body, "reply.txt") };
}

async function readWhole(response) {
  const { body, isWhole } = await receive(response);
  const isJson = response.headers.get("Content-Type")?.startsWith("application/json");
  const jsonLength = Number(response.headers.get("Inference-Header-Content-Length"));
  const shown = Math.min(MOST_SHOWN, jsonLength || Infinity);
  const text = await body.slice(0, shown).text();
  const message = !response.ok && errorIn(text);
  let content = isJson || jsonLength ? highlighted(text) : text;
  if (message) content = html("span", { class: "problem" }, message);
  const note =
    shown === jsonLength
      ? `${size(body.size - shown)} of binary tensors follow. The download has them.`
      : `These are the first ${size(shown)}. The download has the whole reply.`;
  const file = fileOf(body, isJson ? "reply.json" : "reply.bin");
  return { content, isWhole, file, facts: [], note: body.size > shown ? note : "" };
}

function outcomeOf({ ok, status, statusText }, { isWhole, error }, signal) {
  if (error) return { status: badge("bad", "Failed"), error };
  if (isWhole) return { status: badge(ok ? "good" : "bad", `${status} ${statusText}`.trim()) };
  if (signal.aborted) return { status: badge("idle", "Cancelled") };
  return { status: badge("bad", "Broken off"), error: "The connection closed during the reply." };
}

async function exchange(path, body, signal, isCurrent) {
  const startedAt = performance.now();
  const response = await post(path, body, signal);
  if (!isCurrent()) return;
  const isStream = response.headers.get("Content-Type")?.startsWith("text/event-stream");
  const reply = await (isStream ? readEvents(response, isCurrent) : readWhole(response));
  if (!isCurrent()) return;
  const took = duration((performance.now() - startedAt) / 1000);
  const outcome = outcomeOf(response, reply, signal);
  const status = [outcome.status, versionOf(response), ...reply.facts, took, size(reply.file.size)];
  const timing = response.headers.get("Server-Timing") ?? "";
  const showEnd = () => showFrame({ ...reply, ...outcome, status, timing });
  if (isStream) return growContent(showEnd);
  showContent(reply.content);
  showEnd();
}

export const isSending = () => Boolean(latest && !latest.signal.aborted);

export function forgetExchange() {
  latest?.abort();
  latest = null;
  byId("cancel").hidden = true;
  showFrame({ status: ["Reply"] });
  showContent(html("span", { class: "quiet" }, "Send the request to see the model's answer."));
}

export async function send(path, body) {
  const mine = (latest = new AbortController());
  const isCurrent = () => latest === mine;
  byId("cancel").hidden = false;
  showFrame({ status: [badge("busy", "Waiting")] });
  byId("reply").replaceChildren();
  try {
    await exchange(path, body, mine.signal, isCurrent);
  } catch (error) {
    if (!isCurrent()) return;
    const wasCancelled = mine.signal.aborted;
    showFrame({ status: [wasCancelled ? badge("idle", "Cancelled") : badge("bad", "No reply")] });
    const cause = `The server did not answer, or closed the connection (${error.message}).`;
    showContent(wasCancelled ? "" : cause);
  }
  mine.abort();
  if (!isCurrent()) return;
  if (document.activeElement === byId("cancel")) byId("send").focus();
  byId("cancel").hidden = true;
}

onClick(byId("cancel"), () => latest?.abort());
