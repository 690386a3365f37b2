// Turns the server's running totals into a point for each interval between two readings.

const KEPT_S = 900;

/** Within its bucket a quantile is interpolated, as Prometheus does it. */
export function quantile(share, buckets, bounds) {
  let rank = share * buckets.reduce((sum, count) => sum + count, 0);
  for (const [index, upper] of bounds.entries()) {
    const lower = bounds[index - 1] ?? 0;
    if (rank <= buckets[index]) return lower + ((upper - lower) * rank) / buckets[index];
    rank -= buckets[index];
  }
  return bounds.at(-1);
}

/** Null if a total fell, which means that the server has restarted. */
function pointBetween(before, now, seconds, bounds) {
  const rise = (name) => now[name] - before[name];
  const buckets = now.latency.map((count, index) => count - before.latency[index]);
  if ([rise("requests"), rise("calls"), ...buckets].some((count) => count < 0)) return null;
  const timed = buckets.reduce((sum, count) => sum + count, 0);
  return {
    rate: rise("requests") / seconds,
    failures: rise("failures") / seconds,
    mean: timed ? rise("seconds") / timed : null,
    p95: timed ? quantile(0.95, buckets, bounds) : null,
    rows: rise("calls") ? rise("rows") / rise("calls") : null,
  };
}

export class History {
  #points = new Map();
  /** By source: only two readings of the same server can be subtracted. */
  #readings = new Map();
  #lastSource = null;
  hasManySources = false;

  /** The name "" is the whole server's. */
  pointsOf(name) {
    return this.#points.get(name) ?? [];
  }

  /** No point spans the time in which the server did not answer. */
  interrupt() {
    this.#readings.clear();
  }

  /** `at` is this page's time in seconds; intervals are measured by the server's steadier clock. */
  add(state, at) {
    const totals = new Map([["", state.traffic], ...state.models.map((x) => [x.name, x.traffic])]);
    const last = this.#readings.get(state.source);
    const seconds = state.clock_s - last?.clock_s;
    this.hasManySources ||= Boolean(last) && state.source !== this.#lastSource;
    this.#lastSource = state.source;
    this.#readings.set(state.source, { totals, clock_s: state.clock_s });
    const pointsWithNewest = ([name, now]) => {
      const before = last?.totals.get(name);
      const point = before && seconds > 0 && pointBetween(before, now, seconds, state.bounds_s);
      const kept = this.pointsOf(name).filter((old) => old.at > at - KEPT_S);
      return [name, [...kept, { at, ...point }]];
    };
    this.#points = new Map([...totals].map(pointsWithNewest));
  }
}
