// The request editor.

import { hasKey, recall, remember, urlOf } from "../api.js";
import { byId, html, onClick, redraw, setOptions, setText } from "../dom.js";
import { format } from "../json.js";
import { size } from "../units.js";
import { attach, bodyOf, namesIn, partsOnDisk } from "./attachments.js";
import { curlCommand } from "./curl.js";
import { draftFor } from "./drafts.js";
import { forgetExchange, isSending, send } from "./exchange.js";
import { showLineNumbers } from "./line-numbers.js";
import { markAsOld } from "./reply.js";

// A text box takes seconds to lay out megabytes, so a longer example is shown only on request.
const LONGEST_SHOWN = 50_000;

const editor = byId("body");
const radios = [...byId("dialects").querySelectorAll("input")];
const thumbnails = new WeakMap();

let preferredDialect = recall("dialect");
let model, example, draft;
/** The `request()` that the reply answers, if there is one. */
let sent = null;

const route = () => example.path.match(/\w+$/)[0];
const isFolded = () => draft.typed === null && example.body?.length > LONGEST_SHOWN;
const bodyText = () => (isFolded() ? example.body : editor.value);
const fileInput = () => model.file_inputs.find((x) => x.name === byId("upload-input").value);
const mentionedFiles = () => namesIn(editor.value).map((name) => draft.files.get(name));
const request = () => [bodyText(), ...mentionedFiles()];

function say(text, tone = "") {
  setText(byId("request-note"), text);
  byId("request-note").className = `pane-note ${tone}`;
}

function attachmentItem(name) {
  const file = draft.files.get(name);
  if (!file) return html("li", { class: "problem" }, `${name}: choose this file to send it`);
  const isImage = file.type.startsWith("image/");
  if (isImage && !thumbnails.has(file)) thumbnails.set(file, URL.createObjectURL(file));
  const picture = isImage && html("img", { src: thumbnails.get(file), alt: "" });
  return html("li", {}, picture, name, html("span", { class: "quiet" }, size(file.size)));
}

function placeholder() {
  if (example.body === null) return "An example would be too large for this page. Paste a body.";
  if (!isFolded()) return "";
  return `The example is ${size(example.body.length)}. Send it as it is, edit it, or paste a body.`;
}

function drawAttachments() {
  const names = [...new Set(namesIn(editor.value))];
  const files = mentionedFiles().map((file) => file && [file.size, file.lastModified]);
  const hasGreyImage = draft.typed === null && model.has_grey_image;
  redraw(byId("attachments"), [names, files, hasGreyImage], () =>
    hasGreyImage
      ? [html("li", { class: "quiet" }, "The example's image is a grey square.")]
      : names.map(attachmentItem),
  );
}

function drawControls() {
  drawAttachments();
  showLineNumbers();
  markAsOld(sent !== null && request().some((part, index) => part !== sent[index]));
  byId("send").ariaDisabled = isSending(); // A disabled button would lose the focus.
  setText(byId("reset"), draft.discarded === null ? "Reset" : "Undo reset");
  editor.placeholder = placeholder();
  byId("unfold").hidden = !isFolded();
  byId("reset").hidden = draft.typed === null && draft.discarded === null;

  const input = fileInput();
  byId("upload").hidden = !input;
  if (!input) return;
  setText(byId("upload"), input.is_image ? "Choose image…" : "Choose file…");
  byId("files").accept = input.is_image ? "image/jpeg,image/png,image/webp" : "";
  byId("files").multiple = input.shape?.some((length) => length !== 1) ?? true;
}

function drawBody() {
  const text = draft.typed ?? (isFolded() ? "" : format(example.body ?? ""));
  if (editor.value !== text) editor.value = text; // Assigning moves the caret.
  drawControls();
}

/** Put the `chosen` files into `input`. If the body does not allow that, say so. */
function place(input, chosen) {
  try {
    draft.typed = attach(bodyText().trim() || "{}", route(), input, chosen, draft.files);
    draft.choices.set(input.name, chosen);
  } catch (error) {
    if (!(error instanceof SyntaxError)) throw error;
    say("The body is not a JSON object, so the file cannot be added. Fix or reset it.", "bad");
  }
  drawBody();
}

/** The files that were chosen for each input, and that the body still mentions. */
function currentChoices() {
  const mentioned = mentionedFiles();
  const isMentioned = ([, chosen]) => chosen.every((file) => mentioned.includes(file));
  return new Map([...draft.choices].filter(isMentioned));
}

/** The files follow the user from one dialect or signature to another. */
function carryOver(choices) {
  for (const input of model.file_inputs) {
    const chosen = choices.get(input.name);
    if (chosen && chosen !== currentChoices().get(input.name)) place(input, chosen);
  }
}

/** `described` is the server's description of one signature of one version. */
export function showEditor(described) {
  const choices = model?.name === described.name ? currentChoices() : new Map();
  model = described;
  const offered = Object.keys(model.examples);
  const dialect = offered.includes(preferredDialect) ? preferredDialect : offered[0];
  for (const radio of radios) {
    radio.checked = radio.value === dialect;
    radio.parentElement.hidden = !offered.includes(radio.value);
  }
  const before = { draft, path: example?.path };
  example = model.examples[dialect];
  draft = draftFor(model.name, model.signature, dialect);
  if (draft !== before.draft || example.path !== before.path) {
    forgetExchange();
    sent = null;
    say("");
  }
  setText(byId("path"), example.path);
  const inputs = model.file_inputs.map(({ name }) => [name, name]);
  setOptions(byId("upload-input"), inputs, (fileInput() ?? model.file_inputs[0])?.name ?? "");
  drawBody();
  carryOver(choices);
}

async function sendBody() {
  if (isSending()) return;
  const [{ path }, sentFrom, asked] = [example, draft, request()];
  say("");
  let body;
  try {
    body = await bodyOf(bodyText(), draft.files);
  } catch (error) {
    return say(error.message, "bad");
  }
  if (draft !== sentFrom || isSending()) return;
  sent = asked;
  const sending = send(path, body);
  drawControls();
  await sending;
  drawControls();
}

async function copyCurl() {
  let parts;
  try {
    parts = await partsOnDisk(bodyText(), draft.files);
  } catch (error) {
    return say(error.message, "bad");
  }
  const options = { needsKey: hasKey(), streams: route() === "generate_stream" };
  const command = curlCommand(urlOf(example.path), parts, options);
  try {
    await navigator.clipboard.writeText(command);
  } catch {
    // Browsers keep the clipboard from pages that come over plain HTTP from another machine.
    byId("copy-text").value = command;
    byId("copy-dialog").showModal();
    return byId("copy-text").select();
  }
  const advice = [
    options.needsKey ? " Set KEY to your API key first." : "",
    parts.some((part) => part.name) ? " Run it in the folder that holds the files." : "",
  ];
  say(`Copied.${advice.join("")}`, "good");
}

function addFiles(chosen) {
  const input = fileInput();
  if (!chosen.length) return;
  if (chosen.length > 1 && !byId("files").multiple) {
    return say(`The input ${input.name} takes one file at a time.`, "bad");
  }
  say("");
  place(input, chosen);
}

editor.addEventListener("input", () => {
  draft.typed = editor.value;
  say("");
  drawControls();
});

editor.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  if (!event.repeat) sendBody();
});

byId("dialects").addEventListener("change", (event) => {
  preferredDialect = event.target.value;
  remember("dialect", preferredDialect);
  showEditor(model);
});

onClick(byId("send"), sendBody);
onClick(byId("copy-curl"), copyCurl);
onClick(byId("upload"), () => byId("files").click());
byId("upload-input").addEventListener("change", drawControls);

onClick(byId("unfold"), () => {
  draft.typed = format(example.body);
  drawBody();
  editor.focus();
});

onClick(byId("reset"), () => {
  draft.toggleReset();
  say("");
  drawBody();
});

byId("files").addEventListener("change", ({ target }) => {
  addFiles([...target.files]);
  target.value = ""; // Or choosing the same file again would not be a change.
});

for (const type of ["dragover", "dragleave", "drop"]) {
  byId("request").addEventListener(type, (event) => {
    if (!fileInput() || !event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    byId("request").classList.toggle("dropping", type === "dragover");
    if (type === "drop") addFiles([...event.dataTransfer.files]);
  });
}
