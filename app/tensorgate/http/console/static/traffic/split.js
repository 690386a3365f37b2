// Each version's configured share, beside the traffic that it really gets.

import { byId, html, redraw, setText } from "../dom.js";
import { duration, orDash, perSecond, percent } from "../units.js";
import { labelsOf } from "../versions.js";
import { bodyRow, failedShare, headRow, meter } from "./table.js";
import { latencyOf } from "./totals.js";

const COLUMNS = ["Configured", "Real share", "Rate", "Failed", "Mean", "95th percentile"];

/** With no split, the highest version takes all the requests that name none. */
function sharesOf(versions) {
  if (versions.some(({ share }) => share !== null)) return versions.map(({ share }) => share ?? 0);
  const highest = versions.find(({ is_shadow }) => !is_shadow);
  return versions.map((version) => (version === highest ? 100 : 0));
}

function versionRow(version, share, { rise, seconds }, allRequests, bounds) {
  const { requests = 0, failures = 0 } = rise;
  const { mean, p95 } = latencyOf(rise, bounds);
  const bar = meter([["first", requests / allRequests || 0]], share / 100);
  const absence = version.load_id === null && html("small", { class: "problem" }, version.state);
  return bodyRow([`Version ${version.version}`, ...labelsOf(version), absence], COLUMNS, [
    version.is_shadow ? "shadow" : percent(share, 100),
    html("span", { class: "share" }, bar, allRequests ? percent(requests, allRequests) : "–"),
    seconds ? perSecond(requests / seconds) : "–",
    failedShare(failures, requests),
    orDash(duration, mean),
    orDash(duration, p95),
  ]);
}

export function showSplit(model, riseOf, bounds) {
  const versions = model?.versions.filter((x) => x.load_id !== null || x.share !== null) ?? [];
  byId("split").hidden = versions.length < 2;
  if (versions.length < 2) return;
  const [shares, rises] = [sharesOf(versions), versions.map(({ version }) => riseOf(version))];
  const allRequests = rises.reduce((sum, { rise }) => sum + (rise.requests ?? 0), 0);
  const watched = Math.round(Math.max(...rises.map(({ seconds }) => seconds)));
  const span = Number(byId("window").value);
  const period = watched < span - 2 ? `${watched} s` : `${span / 60} min`;
  setText(byId("split-period"), watched ? `Over the last ${period}` : "");
  redraw(byId("split-head"), COLUMNS, () => [headRow("Version", COLUMNS)]);
  redraw(byId("split-rows"), [versions, rises], () =>
    versions.map((version, i) => versionRow(version, shares[i], rises[i], allRequests, bounds)),
  );
}
