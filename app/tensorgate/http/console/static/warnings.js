// The repository's warnings: all of them on the first page, and a model's own on its page.

import { linkTo } from "./address.js";
import { byId, html, redraw, setText } from "./dom.js";
import { count, counted } from "./units.js";

export function showWarnings(warnings, chosen) {
  byId("warnings").hidden = !warnings?.count;
  if (!warnings?.count) return;
  const item = ({ model, text }) => {
    const link = model !== chosen && html("a", { href: linkTo(model) }, model);
    return html("li", {}, link, link && ": ", text);
  };
  const more = warnings.count - warnings.first.length;
  setText(byId("warnings-title"), counted(warnings.count, "warning"));
  redraw(byId("warning-list"), [warnings, chosen], () => [
    ...warnings.first.map(item),
    ...(more ? [html("li", { class: "quiet" }, `The log has ${count(more)} more.`)] : []),
  ]);
}
