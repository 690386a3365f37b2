// What the user has typed, for each model, signature and dialect. It outlives a reload.

import { recall, remember } from "../api.js";

const drafts = new Map();
const unsaved = new Set();

class Draft {
  files = new Map();
  /** The files that were last chosen for each input, by its name. */
  choices = new Map();
  /** What the last reset threw away, until the next edit. */
  discarded = null;
  #name;
  #typed;

  constructor(name) {
    this.#name = name;
    this.#typed = recall(name);
  }

  /** Null while the example is untouched, so that it may follow the model's changes. */
  get typed() {
    return this.#typed;
  }

  set typed(text) {
    this.#typed = text;
    this.discarded = null;
    if (remember(this.#name, text)) unsaved.delete(this);
    else unsaved.add(this);
  }

  toggleReset() {
    const { typed, discarded } = this;
    this.typed = discarded;
    this.discarded = typed;
  }
}

export function draftFor(...identity) {
  const name = `draft ${JSON.stringify(identity)}`;
  if (!drafts.has(name)) drafts.set(name, new Draft(name));
  return drafts.get(name);
}

/** Lets the page reload without asking, and lose what was not saved. */
export const abandonDrafts = () => unsaved.clear();

// A draft that is too large for the tab's storage would be lost, so have the browser ask first.
addEventListener("beforeunload", (event) => {
  if (unsaved.size) event.preventDefault();
});
