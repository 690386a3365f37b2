// Shows the traffic of the server or of one model, over the period that the user has chosen.

import { byId, onClick, setText } from "../dom.js";
import { count, counted } from "../units.js";
import { History } from "./history.js";
import { showPlots } from "./plots.js";
import { showShadow } from "./shadow.js";
import { showSplit } from "./split.js";
import { figuresOf, sumOf } from "./totals.js";

export const history = new History();
export const secondsNow = () => performance.now() / 1000;

let pausedAt = null;
let shown = null;

function periodNow() {
  const [now, span] = [pausedAt ?? secondsNow(), Number(byId("window").value)];
  return { now, span, isPaused: pausedAt !== null };
}

function pointsIn({ now, span }, ...path) {
  return history.pointsOf(...path).filter(({ at }) => at >= now - span && at <= now);
}

/** All that rose in the period, and the seconds in which it was watched. */
function riseIn(period, ...path) {
  const points = pointsIn(period, ...path).filter((point) => point.rise);
  const seconds = points.reduce((sum, point) => sum + point.seconds, 0);
  return { rise: sumOf(points.map((point) => point.rise)), seconds };
}

/** `name` is "" for the whole server. */
export function showTraffic(state, name, model) {
  shown = [state, name, model];
  const [period, bounds] = [periodNow(), state.bounds_s];
  const riseOf = (...path) => riseIn(period, name, ...path);
  showSplit(model, riseOf, bounds);
  showShadow(model, riseOf, bounds);
  byId("traffic").hidden = Boolean(name) && !model?.versions.length;
  if (byId("traffic").hidden) return;
  byId("replicas").hidden = !history.hasManySources;
  const { requests = 0, failures = 0, waiting = 0 } = (model ?? state).traffic;
  const counts = [counted(requests, "request"), `${count(failures)} failed`];
  setText(byId("counts"), [...counts, `${count(waiting)} waiting`].join(" · "));
  const plotted = ({ at, rise, seconds }) => ({ at, ...(rise && figuresOf(rise, seconds, bounds)) });
  showPlots(pointsIn(period, name).map(plotted), period);
}

export const redrawTraffic = () => shown && showTraffic(...shown);

byId("window").addEventListener("change", redrawTraffic);

onClick(byId("pause"), () => {
  pausedAt = pausedAt === null ? secondsNow() : null;
  setText(byId("pause"), pausedAt === null ? "Pause" : "Resume");
  redrawTraffic();
});
