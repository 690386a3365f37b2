// Shows a stream's events as they come. Of a long stream, only the newest stay on the page.

import { html } from "../dom.js";
import { counted } from "../units.js";
import { MOST_SHOWN, errorIn, growContent } from "./reply.js";

export class Events {
  count = 0;
  /** A stream that fails has sent its 200 already, so its last event holds the error. */
  error = "";
  #decoder = new TextDecoder();
  #unfinished = "";
  #shownLength = 0;
  #isCut = false;

  add(bytes) {
    const events = (this.#unfinished + this.#decoder.decode(bytes, { stream: true })).split("\n\n");
    this.#unfinished = events.pop();
    growContent((pane) => events.forEach((event) => this.#show(pane, event)));
  }

  #show(pane, event) {
    this.error = event.startsWith('data: {"error"') ? errorIn(event.slice("data: ".length)) : "";
    if (this.error) return;
    this.count++;
    const text = event.slice(0, MOST_SHOWN);
    this.#isCut ||= text.length < event.length;
    pane.append(html("div", { class: "event" }, text));
    this.#shownLength += text.length;
    while (this.#shownLength > MOST_SHOWN) {
      this.#shownLength -= pane.firstChild.textContent.length;
      pane.firstChild.remove();
      this.#isCut = true;
    }
  }

  get summary() {
    return counted(this.count, "event");
  }

  get note() {
    return this.#isCut ? "Only the newest events are shown. The download has them all." : "";
  }
}
