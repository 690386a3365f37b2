// Keeps by how much the server's running totals rose between each two readings.

import { riseBetween } from "./totals.js";

const KEPT_S = 900;
// A click or a search reads the state early. So short an interval would give a wild rate.
const SHORTEST_S = 0.5;

/** A name for some totals: the server's (""), a model's, or a part of a model's. */
const keyOf = (...path) => JSON.stringify(path);

function totalsIn({ traffic, models, model }) {
  const summaries = model ? [...models, model] : models;
  const { name, version_traffic = {}, shadow } = model ?? {};
  return new Map([
    [keyOf(""), traffic],
    ...summaries.map((x) => [keyOf(x.name), x.traffic]),
    ...Object.entries(version_traffic).map(([version, totals]) => [keyOf(name, version), totals]),
    ...(shadow ? [[keyOf(name, shadow.version, "shadow"), shadow.results]] : []),
  ]);
}

export class History {
  #points = new Map();
  /** By source: only two readings of the same server can be subtracted. */
  #readings = new Map();
  #lastSource = null;
  hasManySources = false;

  /** Each has a time, `at`. Unless it is a gap, it has a `rise`, which took so many `seconds`. */
  pointsOf(...path) {
    return this.#points.get(keyOf(...path)) ?? [];
  }

  /** No point spans the time in which the server did not answer. */
  interrupt() {
    this.#readings.clear();
  }

  /** `at` is this page's time in seconds; intervals are measured by the server's steadier clock. */
  add(state, at) {
    const last = this.#readings.get(state.source);
    const seconds = state.clock_s - last?.clock_s;
    if (seconds >= 0 && seconds < SHORTEST_S) return;
    const totals = totalsIn(state);
    this.hasManySources ||= Boolean(last) && state.source !== this.#lastSource;
    this.#lastSource = state.source;
    this.#readings.set(state.source, { totals, clock_s: state.clock_s });
    for (const [key, now] of totals) {
      const before = last?.totals.get(key);
      const rise = before && seconds > 0 && riseBetween(before, now);
      if (!this.#points.has(key)) this.#points.set(key, []);
      this.#points.get(key).push(rise ? { at, seconds, rise } : { at });
    }
    this.#dropBefore(at - KEPT_S);
  }

  #dropBefore(oldest) {
    for (const [key, points] of this.#points) {
      while (points[0]?.at <= oldest) points.shift();
      if (!points.length) this.#points.delete(key);
    }
  }
}
