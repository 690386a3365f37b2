// The table of models. Its rows add up to the server's totals.

import { linkTo } from "./address.js";
import { byId, html, redraw, setText, syncChildren } from "./dom.js";
import { count, counted } from "./units.js";
import { showVersions } from "./versions.js";

function newRow({ name }) {
  const link = html("a", { href: linkTo(name) }, name);
  const notLoaded = html("span", { class: "state idle" }, "Not loaded");
  return html(
    "tr",
    {},
    html("th", { scope: "row" }, link, html("small", { class: "warning-count" })),
    html("td", {}, html("ul", { class: "versions" }), notLoaded),
    html("td", { class: "number" }),
    html("td", { class: "number" }),
  );
}

function updateRow({ cells }, { versions, traffic, warning_count }) {
  setText(cells[0].lastChild, warning_count ? counted(warning_count, "warning") : "");
  showVersions(cells[1].firstChild, versions);
  cells[1].lastChild.hidden = versions.length > 0;
  setText(cells[2], count(traffic.requests ?? 0));
  setText(cells[3], count(traffic.failures ?? 0));
}

/** The requests that no listed model accounts for. */
function otherRows({ models, traffic, unknown_traffic }) {
  const unknown = (name) => unknown_traffic[name] ?? 0;
  const unlisted = (name) =>
    models.reduce((rest, x) => rest - (x.traffic[name] ?? 0), (traffic[name] ?? 0) - unknown(name));
  return [
    ["Other models", "Not listed here, or unloaded since", unlisted],
    ["Unknown models", "Names that the server did not have", unknown],
  ]
    .map(([title, note, total]) => [title, note, total("requests"), total("failures")])
    .filter(([, , requests]) => requests > 0);
}

function otherRow([title, note, ...totals]) {
  const cells = totals.map((total) => html("td", { class: "number" }, count(total)));
  return html("tr", {}, html("th", { scope: "row" }, title), html("td", {}, note), ...cells);
}

function whyEmpty({ model_count, is_started, control_mode }) {
  if (model_count) return ["No model matches the search", ""];
  if (!is_started) return ["The server is starting", "Its models appear here as it finds them."];
  const advice = {
    explicit: "This server loads models on request: POST /v2/repository/models/NAME/load.",
    none: "This server reads its repository once. Add a model and start it again.",
  };
  const usual = "Put one in the repository, as NAME/1/model.onnx or the like, and it appears here.";
  return ["No models yet", advice[control_mode] ?? usual];
}

function summaryOf({ models, model_count, match_count, serving_count, control_mode }) {
  const loaded = `${count(serving_count)} of ${count(model_count)} loaded`;
  const cut = `showing ${models.length} of ${count(match_count)}, chosen for failures and traffic`;
  return [control_mode === "on-demand" && loaded, models.length < match_count && cut]
    .filter(Boolean)
    .join(" · ");
}

export function showOverview(state) {
  const others = otherRows(state);
  byId("model-table").hidden = !state.models.length && !others.length;
  byId("empty").hidden = state.models.length > 0;
  const [title, advice] = whyEmpty(state);
  redraw(byId("empty"), [title, advice], () => [
    html("h3", {}, title),
    html("p", { class: "quiet" }, advice),
  ]);
  setText(byId("listed"), summaryOf(state));
  syncChildren(byId("model-rows"), state.models, newRow, updateRow);
  redraw(byId("other-rows"), others, () => others.map(otherRow));
}
