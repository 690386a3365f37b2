// The list of models, the table of them all, and a model's versions.

import { byId, html, redraw, setText, syncChildren } from "./dom.js";
import { count } from "./units.js";

const TONES = { serving: "good", loading: "busy", loaded: "busy", unloading: "busy", failed: "bad" };
const FEWEST_TO_FILTER = 9;

const linkTo = (name) => `#${new URLSearchParams({ model: name })}`;

/** A tone, and a word that says the same to those who do not see its colour. */
function healthOf({ versions }) {
  const has = (state) => versions.some((version) => version.state === state);
  if (has("serving")) {
    const hasFailure = has("failed") || versions.some((x) => x.state === "serving" && x.reason);
    return hasFailure ? ["busy", "degraded"] : ["good", "serving"];
  }
  const state = ["loading", "loaded", "failed", "unloading"].find(has) ?? "retired";
  return [TONES[state] ?? "idle", state];
}

function versionItem({ version, state, reason, labels }) {
  const tone = TONES[state] ?? "idle";
  const warning = `notice code ${state === "failed" ? "bad" : "busy"}`;
  return html(
    "li",
    {},
    html("span", { class: `state ${tone}` }, `Version ${version} ${state}`),
    ...labels.map((label) => html("span", { class: "label", title: "Label" }, label)),
    reason && html("p", { class: warning }, reason),
  );
}

export function showVersions(list, versions) {
  redraw(list, versions, () => versions.map(versionItem));
}

function matching(models) {
  byId("filter").hidden = models.length < FEWEST_TO_FILTER && !byId("filter").value;
  const wanted = byId("filter").value.trim().toLowerCase();
  return models.filter(({ name }) => name.toLowerCase().includes(wanted));
}

function markCurrent(link, isCurrent) {
  link.ariaCurrent = isCurrent ? "page" : null;
}

function newLink({ name }) {
  const parts = [["dot"], ["name", name], ["aside"]].map(([kind, text]) =>
    html("span", { class: kind }, text),
  );
  return html("li", {}, html("a", { href: linkTo(name), title: name }, ...parts));
}

export function showLinks(models, chosen) {
  const shown = matching(models);
  const total = count(models.length);
  setText(byId("model-count"), shown.length < models.length ? `${shown.length} of ${total}` : total);
  markCurrent(byId("overview-link"), !chosen);
  syncChildren(byId("model-links"), shown, newLink, (item, model) => {
    const [tone, word] = healthOf(model);
    item.className = tone;
    setText(item.querySelector(".aside"), word);
    markCurrent(item.firstChild, model.name === chosen);
  });
}

function newRow({ name }) {
  return html(
    "tr",
    {},
    html("th", { scope: "row" }, html("a", { href: linkTo(name) }, name)),
    html("td", {}, html("ul", { class: "versions" })),
    html("td", { class: "number" }),
    html("td", { class: "number" }),
  );
}

function adviceWhenEmpty({ is_started, control_mode }) {
  if (!is_started) return ["The server is starting", "Its models appear here as it finds them."];
  const advice = {
    poll: "Put one in the repository, as NAME/1/model.onnx or the like, and it appears here.",
    explicit: "This server loads models on request: POST /v2/repository/models/NAME/load.",
    none: "This server reads its repository once. Add a model and start it again.",
  };
  return ["No models yet", advice[control_mode]];
}

export function showTable(state) {
  const shown = matching(state.models);
  byId("model-table").hidden = !shown.length;
  byId("empty").hidden = shown.length > 0;
  const [title, advice] = state.models.length
    ? ["No model matches the filter", ""]
    : adviceWhenEmpty(state);
  redraw(byId("empty"), [title, advice], () => [
    html("h3", {}, title),
    html("p", { class: "quiet" }, advice),
  ]);
  syncChildren(byId("model-rows"), shown, newRow, ({ cells }, { versions, traffic }) => {
    const current = versions.filter(({ state }) => state !== "retired");
    showVersions(cells[1].firstChild, current.length ? current : versions.slice(0, 1));
    setText(cells[2], count(traffic.requests));
    setText(cells[3], count(traffic.failures));
  });
}
