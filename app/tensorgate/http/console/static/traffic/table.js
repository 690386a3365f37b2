// Parts of the tables that put versions side by side.

import { html, svg } from "../dom.js";
import { count, percent } from "../units.js";

export function headRow(first, columns) {
  const heading = (title) => html("th", { scope: "col", class: "number" }, title);
  return html("tr", {}, html("th", { scope: "col" }, first), ...columns.map(heading));
}

/** A narrow screen shows each cell's `data-title` in place of the head row. */
export function bodyRow(heading, columns, cells) {
  const cell = (content, index) =>
    html("td", { class: "number", "data-title": columns[index] }, content);
  return html("tr", {}, html("th", { scope: "row" }, ...heading), ...cells.map(cell));
}

export function failedShare(failures, requests) {
  if (!requests) return "–";
  const title = `${count(failures)} of ${count(requests)}`;
  return html("span", { class: failures ? "problem" : "", title }, percent(failures, requests));
}

/** A bar of `parts`, each a tone and a fraction of the width, with a mark at `target` if given. */
export function meter(parts, target = null) {
  let start = 0;
  const rect = (tone, x, width) => svg("rect", { class: tone, x: `${100 * x}%`, width });
  const filled = parts.map(([tone, fraction]) => {
    start += fraction;
    return rect(tone, start - fraction, `${100 * fraction}%`);
  });
  const mark = target !== null && rect("target", target, 2);
  return svg("svg", { class: "meter", "aria-hidden": true }, ...filled, mark);
}
