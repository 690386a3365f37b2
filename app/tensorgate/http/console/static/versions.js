// A model's versions and their states.

import { html, redraw } from "./dom.js";
import { devices, percent } from "./units.js";

const TONES = { serving: "good", loading: "busy", loaded: "busy", unloading: "busy", failed: "bad" };

/** A tone, and a word that says the same to those who do not see its colour. */
export function healthOf({ versions }) {
  if (!versions.length) return ["idle", "not loaded"];
  const has = (state) => versions.some((version) => version.state === state);
  if (has("serving")) {
    const hasFailure = has("failed") || versions.some((x) => x.state === "serving" && x.reason);
    return hasFailure ? ["busy", "degraded"] : ["good", "serving"];
  }
  const state = ["loading", "loaded", "failed", "unloading"].find(has) ?? "retired";
  return [TONES[state] ?? "idle", state];
}

export const labelsOf = ({ labels }) =>
  labels.map((label) => html("span", { class: "label", title: "Label" }, label));

function versionItem(row) {
  const { version, state, reason, share, is_shadow, device } = row;
  const facts = [
    share !== null && `${percent(share, 100)} of traffic`,
    is_shadow && "shadow",
    device && `on ${devices(device)}`,
  ].filter(Boolean);
  return html(
    "li",
    {},
    html("span", { class: `state ${TONES[state] ?? "idle"}` }, `Version ${version} ${state}`),
    ...labelsOf(row),
    facts.length > 0 && html("small", { class: "quiet" }, facts.join(" · ")),
    reason && html("p", { class: `notice code ${state === "failed" ? "bad" : "busy"}` }, reason),
  );
}

export function showVersions(list, versions) {
  redraw(list, versions, () => versions.map(versionItem));
}
