// Arithmetic on the server's totals. They are numbers by name, and one that is left out is 0.
// A latency bucket's name is its index.

/** Null if a total fell, which means that the server has restarted. */
export function riseBetween(before, now) {
  const names = Object.keys({ ...before, ...now }).filter((name) => name !== "waiting");
  const rises = names.map((name) => [name, (now[name] ?? 0) - (before[name] ?? 0)]);
  // Sums of seconds are added up in no fixed order, so they may fall by a rounding error.
  if (rises.some(([, rise]) => rise < -1e-6)) return null;
  return Object.fromEntries(rises.filter(([, rise]) => rise > 0));
}

export function sumOf(parts) {
  const sum = {};
  for (const [name, number] of parts.flatMap(Object.entries)) sum[name] = (sum[name] ?? 0) + number;
  return sum;
}

const addUp = (items, measure) => items.reduce((sum, item) => sum + measure(item), 0);

/**
 * The time within which `share` of the requests ended. The buckets say which of them holds it.
 * The exact sum of `seconds` says how high in their buckets the requests lie, which makes the
 * result exact for one request, and close for a model that always takes about the same time.
 */
function quantile(share, buckets, seconds) {
  const [bounded, beyond] = [buckets.slice(0, -1), buckets.at(-1)];
  const least = addUp(buckets, ({ count, lower }) => count * lower);
  const room = addUp(bounded, ({ count, width }) => count * width);
  const height = beyond.count ? 0.5 : Math.max(0, Math.min(1, (seconds - least) / room));
  const spread = 2 * Math.min(height, 1 - height);
  let rank = Math.ceil(share * addUp(buckets, ({ count }) => count));
  for (const { count, lower, width } of bounded) {
    if (rank <= count) return lower + width * (height + spread * ((rank - 0.5) / count - 0.5));
    rank -= count;
  }
  return beyond.lower + Math.max(0, seconds - least - room / 2) / beyond.count;
}

/** The mean and the 95th percentile, which are null if nothing was timed. */
export function latencyOf(totals, bounds) {
  const buckets = [0, ...bounds].map((lower, index) => {
    return { count: totals[index] ?? 0, lower, width: bounds[index] - lower };
  });
  const [timed, seconds] = [addUp(buckets, ({ count }) => count), totals.seconds ?? 0];
  if (!timed) return { mean: null, p95: null };
  return { mean: seconds / timed, p95: quantile(0.95, buckets, seconds) };
}

/** What a plot shows of a `rise` that took so many `seconds`. */
export function figuresOf(rise, seconds, bounds) {
  const { requests = 0, failures = 0, calls, rows = 0 } = rise;
  const rates = { rate: requests / seconds, failures: failures / seconds };
  return { ...rates, ...latencyOf(rise, bounds), rows: calls ? rows / calls : null };
}
