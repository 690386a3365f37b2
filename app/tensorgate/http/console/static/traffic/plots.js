// The three live plots.

import { byId, html, setText, svg } from "../dom.js";
import { brief, duration, orDash, perSecond } from "../units.js";

const MARGIN = { left: 46, top: 8, bottom: 18 };
// An older point than this does not stand for now.
const FRESH_S = 3;
const isKnown = (value) => typeof value === "number";

const PLOTS = [
  {
    title: "Request rate",
    word: perSecond,
    leastTop: 2,
    series: [
      { key: "rate", label: "all", tone: "first", isFilled: true },
      { key: "failures", label: "failed", tone: "bad", hidesZero: true },
    ],
  },
  {
    title: "Latency",
    word: duration,
    leastTop: 0.001,
    series: [
      { key: "mean", label: "mean", tone: "first", isFilled: true },
      { key: "p95", label: "95th percentile", tone: "second" },
    ],
  },
  {
    title: "Batch size",
    word: brief,
    leastTop: 2,
    series: [{ key: "rows", label: "mean rows in a model call", tone: "first", isFilled: true }],
  },
];

/** A number at or above `peak` that is round, and whose half is too. */
function roundUp(peak) {
  const unit = 10 ** Math.floor(Math.log10(peak));
  return unit * [1, 2, 3, 4, 6, 8, 10].find((step) => step * unit >= peak * (1 - 1e-9));
}

/** The stretches of `points` in which `key` has a value. */
function runsOf(points, key) {
  const runs = [[]];
  for (const point of points) {
    if (isKnown(point[key])) runs.at(-1).push(point);
    else runs.push([]);
  }
  return runs.filter((run) => run.length);
}

function marksOf({ key, tone, isFilled, hidesZero }, points, x, y) {
  if (hidesZero && !points.some((point) => point[key])) return [];
  const paths = { area: "", line: "", points: "" };
  for (const run of runsOf(points, key)) {
    const line = `M${run.map((point) => `${x(point.at)},${y(point[key])}`).join("L")}`;
    if (run.length === 1) paths.points += `${line}h0`;
    else paths.line += line;
    if (isFilled) paths.area += `${line}V${y(0)}H${x(run[0].at)}Z`;
  }
  return Object.entries(paths).map(([kind, d]) => svg("path", { class: `${kind} ${tone}`, d }));
}

class Plot {
  #kind;
  #canvas = svg("svg", { role: "img" });
  #readings;
  #view = { points: [], now: 0, span: 60, isPaused: false };
  #pointerX = null;

  constructor(kind) {
    this.#kind = kind;
    this.#readings = kind.series.map(() => html("dd"));
    const legend = kind.series.map(({ label, tone }, index) => {
      const term = html("dt", {}, html("span", { class: `dot ${tone}` }), label);
      return html("div", {}, term, this.#readings[index]);
    });
    const attributes = { class: "card plot", role: "group", "aria-label": kind.title };
    const parts = [html("h3", {}, kind.title), html("dl", {}, ...legend), this.#canvas];
    const card = html("div", attributes, ...parts);
    byId("plots").append(card);
    new ResizeObserver(() => this.#draw()).observe(this.#canvas);
    for (const type of ["pointermove", "pointerleave"]) {
      this.#canvas.addEventListener(type, (event) => {
        const { left } = this.#canvas.getBoundingClientRect();
        this.#pointerX = type === "pointermove" ? event.clientX - left : null;
        this.#draw();
      });
    }
  }

  show(view) {
    this.#view = view;
    this.#draw();
  }

  #latest() {
    const { points, now } = this.#view;
    return points.findLast((point) => isKnown(point.rate) && point.at > now - FRESH_S);
  }

  #nearestToPointer(x) {
    const measured = this.#view.points.filter((point) => isKnown(point[this.#kind.series[0].key]));
    const distance = (point) => Math.abs(x(point.at) - this.#pointerX);
    return measured.sort((a, b) => distance(a) - distance(b))[0];
  }

  #draw() {
    const { title, word, leastTop, series } = this.#kind;
    const { points, now, span, isPaused } = this.#view;
    const { width, height } = this.#canvas.getBoundingClientRect();
    const values = points.flatMap((point) => series.map(({ key }) => point[key])).filter(isKnown);
    const top = roundUp(Math.max(leastTop, ...values));
    const floor = height - MARGIN.bottom;
    const x = (at) => width - ((now - at) / span) * (width - MARGIN.left);
    const y = (value) => floor - (value / top) * (floor - MARGIN.top);
    const label = (x, y, anchor, text) => svg("text", { x, y, "text-anchor": anchor }, text);

    const chosen = this.#pointerX === null ? this.#latest() : this.#nearestToPointer(x);
    series.forEach(({ key }, i) => setText(this.#readings[i], orDash(word, chosen?.[key])));

    const cursor = chosen && this.#pointerX !== null && `M${x(chosen.at)},${MARGIN.top}V${floor}`;
    const peak = values.length ? `the peak is ${word(Math.max(...values))}` : "no requests";
    this.#canvas.setAttribute("aria-label", `${title} in the last ${span / 60} min: ${peak}`);
    this.#canvas.replaceChildren(
      ...[0, top / 2, top].flatMap((value) => [
        svg("path", { class: "grid", d: `M${MARGIN.left},${Math.round(y(value)) + 0.5}H${width}` }),
        label(MARGIN.left - 6, y(value) + 4, "end", value ? word(value) : "0"),
      ]),
      label(MARGIN.left, height - 3, "start", `${span / 60} min ago`),
      label(width, height - 3, "end", isPaused ? "paused" : "now"),
      ...series.flatMap((one) => marksOf(one, points, x, y)),
      ...(cursor ? [svg("path", { class: "cursor", d: cursor })] : []),
    );
  }
}

const plots = PLOTS.map((kind) => new Plot(kind));

/** `points` have a time, `at`, and figures. `period` is the time that they cover. */
export function showPlots(points, period) {
  for (const plot of plots) plot.show({ points, ...period });
}
