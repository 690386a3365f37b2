// The page of a model that loads at its first request. Only the button loads it, never the page.

import { loadOnDemand } from "./api.js";
import { byId, onClick, setText } from "./dom.js";

let shownName = null;

export function showNotLoaded(model) {
  const name = model && !model.versions.length ? model.name : null;
  if (name !== shownName) setText(byId("load-problem"), "");
  shownName = name;
  byId("not-loaded").hidden = name === null;
}

onClick(byId("load"), async () => {
  const name = shownName;
  try {
    await loadOnDemand(name);
  } catch (error) {
    if (name === shownName) setText(byId("load-problem"), error.message);
  }
});
