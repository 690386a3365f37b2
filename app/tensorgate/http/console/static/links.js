// The list of models at the side, which on a narrow screen is a strip at the top.

import { linkTo } from "./address.js";
import { byId, html, setNotice, setText, syncChildren } from "./dom.js";
import { count } from "./units.js";
import { healthOf } from "./versions.js";

const FEWEST_TO_SEARCH = 9;

function markCurrent(link, isCurrent) {
  link.ariaCurrent = isCurrent ? "page" : null;
}

function newLink({ name }) {
  const parts = [["dot"], ["name", name], ["aside"]].map(([kind, text]) =>
    html("span", { class: kind }, text),
  );
  return html("li", {}, html("a", { href: linkTo(name), title: name }, ...parts));
}

let revealed = null;

/** Once for each link, so that the user may scroll away. `scrollIntoView` moves the page too. */
function revealCurrent() {
  const list = byId("links");
  const link = list.querySelector("[aria-current]");
  if (link === revealed) return;
  revealed = link;
  if (!link) return;
  const [inner, outer] = [link.getBoundingClientRect(), list.getBoundingClientRect()];
  const distance = (start, end) => {
    const [before, after] = [inner[start] - outer[start], inner[end] - outer[end]];
    return before < 0 || after > 0 ? (before + after) / 2 : 0;
  };
  list.scrollBy(distance("left", "right"), distance("top", "bottom"));
}

export function showLinks({ models, model_count, match_count }, chosen) {
  byId("search").hidden = model_count < FEWEST_TO_SEARCH && !byId("search").value;
  const matches = match_count < model_count ? `${count(match_count)} of ` : "";
  setText(byId("model-count"), `${matches}${count(model_count)}`);
  markCurrent(byId("overview-link"), !chosen);
  syncChildren(byId("model-links"), models, newLink, (item, model) => {
    const [tone, word] = healthOf(model);
    item.className = tone;
    setText(item.querySelector(".aside"), word);
    markCurrent(item.firstChild, model.name === chosen);
  });
  const more = match_count - models.length;
  setNotice(byId("more-links"), more ? `Search for the other ${count(more)}.` : "");
  revealCurrent();
}
