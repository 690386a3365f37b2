// The pane that shows a reply.

import { byId, html, setText } from "../dom.js";
import { layOut, tokensOf } from "../json.js";
import { duration } from "../units.js";

// Laying out more would stall the page. The download has all of it.
export const MOST_SHOWN = 64 * 1024;

function kindOf(piece, next) {
  if (piece.startsWith('"')) return next === ":" ? "key" : "string";
  return /^-?[a-zA-Z]/.test(piece) ? "word" : null;
}

export function highlighted(json) {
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

/** The message in one of the server's errors, or "" if `json` is something else. */
export function errorIn(json) {
  try {
    const { error, ...others } = JSON.parse(json);
    return typeof error === "string" && !Object.keys(others).length ? error : "";
  } catch {
    return "";
  }
}

export const badge = (tone, text) => html("span", { class: `state ${tone}` }, text);

export function showContent(content) {
  byId("reply").replaceChildren(content);
  byId("reply").scrollTop = 0;
}

/** Change the content, and keep its end in view unless the reader has scrolled up. */
export function growContent(change) {
  const pane = byId("reply");
  const wasAtEnd = pane.scrollHeight - pane.scrollTop - pane.clientHeight < 8;
  change(pane);
  if (wasAtEnd) pane.scrollTop = pane.scrollHeight;
}

/** Each stage of a Server-Timing header, such as "queue;dur=0.1, model;dur=2". */
function stagesIn(timing) {
  const stages = [...timing.matchAll(/([\w-]+)[^,]*?;\s*dur=([\d.]+)/g)];
  return stages.map(([, name, ms]) =>
    html("div", {}, html("dt", {}, name), html("dd", {}, duration(ms / 1000))),
  );
}

/** All that surrounds the content. */
export function showFrame({ status, error = "", note = "", timing = "", file = null }) {
  const link = byId("download");
  byId("reply-status").replaceChildren(...status.filter(Boolean).map((x) => html("span", {}, x)));
  setText(byId("reply-error"), error);
  setText(byId("reply-note"), note);
  byId("timing").replaceChildren(...stagesIn(timing));
  URL.revokeObjectURL(link.href);
  link.hidden = !file;
  if (file) Object.assign(link, { href: URL.createObjectURL(file), download: file.name });
}

export function markAsOld(isOld) {
  byId("reply-pane").classList.toggle("old", isOld);
  setText(byId("reply-old"), isOld ? "Old reply: the request has changed since it was sent." : "");
}
