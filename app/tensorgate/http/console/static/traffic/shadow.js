// How the shadow version's answers, errors and times compare with the served ones.

import { byId, html, redraw, setText } from "../dom.js";
import { count, counted, duration, orDash, percent } from "../units.js";
import { bodyRow, failedShare, headRow, meter } from "./table.js";
import { latencyOf, sumOf } from "./totals.js";

const RESULTS = [
  ["same", "good"],
  ["different", "busy"],
  ["failed", "bad"],
  ["dropped", "idle"],
];
const COLUMNS = ["Failed", "Mean model time", "95th percentile"];

/** A copy that failed does not agree. One that was dropped says nothing. */
const triedIn = ({ same = 0, different = 0, failed = 0 }) => same + different + failed;
const agreementIn = (results) => percent(results.same ?? 0, triedIn(results));

function drawAgreement(results, lately) {
  const tried = triedIn(results);
  const recent = triedIn(lately) ? `; ${agreementIn(lately)} in the time shown` : "";
  const note = tried ? `of ${counted(tried, "request")}${recent}` : "Nothing is compared yet.";
  setText(byId("agreement"), tried ? agreementIn(results) : "–");
  setText(byId("agreement-note"), note);
  const all = tried + (results.dropped ?? 0);
  redraw(byId("result-bar"), results, () => [
    meter(RESULTS.map(([result, tone]) => [tone, results[result] / all || 0])),
  ]);
  redraw(byId("results"), results, () =>
    RESULTS.map(([result, tone]) => {
      const term = html("dt", {}, html("span", { class: `dot ${tone}` }), result);
      return html("div", {}, term, html("dd", {}, count(results[result] ?? 0)));
    }),
  );
}

function sideRow(title, failures, requests, times, bounds) {
  const { mean, p95 } = latencyOf(times, bounds);
  const cells = [failedShare(failures, requests), orDash(duration, mean), orDash(duration, p95)];
  return bodyRow([title], COLUMNS, cells);
}

export function showShadow(model, riseOf, bounds) {
  byId("shadow").hidden = !model?.shadow;
  if (!model?.shadow) return;
  const { version, results, served_times, shadow_times } = model.shadow;
  const others = Object.entries(model.version_traffic).filter(([number]) => number !== version);
  // A bad request that both versions refuse is no failure of the shadow, so it is none here.
  const { requests = 0, server_failures: failures = 0 } = sumOf(others.map(([, x]) => x));
  drawAgreement(results, riseOf(version, "shadow").rise);
  redraw(byId("shadow-head"), COLUMNS, () => [headRow("Version", COLUMNS)]);
  const sides = [
    ["Served", failures, requests, served_times],
    [`Shadow, version ${version}`, results.failed ?? 0, triedIn(results), shadow_times],
  ];
  redraw(byId("shadow-rows"), sides, () => sides.map((side) => sideRow(...side, bounds)));
}
