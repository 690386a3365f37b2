// Numbers the editor's lines, since the server's errors cite them.

import { byId, redraw } from "../dom.js";

const [editor, numbers] = [byId("body"), byId("line-numbers")];

function follow() {
  numbers.style.translate = `0 ${-editor.scrollTop}px`;
}

export function showLineNumbers() {
  const length = editor.value.split("\n").length;
  redraw(numbers, length, () => [Array.from({ length }, (_, index) => index + 1).join("\n")]);
  numbers.parentElement.style.setProperty("--digits", String(length).length);
  follow();
}

editor.addEventListener("scroll", follow);
