// The request editor.

import { hasKey, recall, remember, urlOf } from "../api.js";
import { attach, bodyOf, namesIn, partsOf } from "./attachments.js";
import { curlCommand } from "./curl.js";
import { byId, html, redraw, setOptions, setText } from "../dom.js";
import { draftFor } from "./drafts.js";
import { format } from "../json.js";
import { cancel, clearReply, isSending, send } from "./reply.js";
import { size } from "../units.js";

// A text box takes seconds to lay out megabytes, so a longer example is shown only on request.
const LONGEST_SHOWN = 50_000;

const editor = byId("body");
const radios = [...byId("dialects").querySelectorAll("input")];
const thumbnails = new WeakMap();

let preferredDialect = recall("dialect");
let model, example, draft;

const route = () => example.path.match(/\w+$/)[0];
const isFolded = () => draft.typed === null && example.body?.length > LONGEST_SHOWN;
const bodyText = () => (isFolded() ? example.body : editor.value);
const fileInput = () => model.file_inputs.find((x) => x.name === byId("upload-input").value);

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

function drawControls() {
  const names = [...new Set(namesIn(editor.value))];
  const files = names.map((name) => draft.files.get(name));
  const shown = [names, files.map((file) => file && [file.size, file.lastModified])];
  redraw(byId("attachments"), shown, () => names.map(attachmentItem));
  setText(byId("send"), isSending() ? "Cancel" : "Send");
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

/** `described` is the server's description of one signature of one version. */
export function showEditor(described) {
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
    clearReply();
    say("");
  }
  setText(byId("path"), example.path);
  const inputs = model.file_inputs.map(({ name }) => [name, name]);
  setOptions(byId("upload-input"), inputs, (fileInput() ?? model.file_inputs[0])?.name ?? "");
  drawBody();
}

async function sendBody() {
  const [{ path }, sentFrom] = [example, draft];
  say("");
  let body;
  try {
    body = await bodyOf(bodyText(), draft.files);
  } catch (error) {
    return say(error.message, "bad");
  }
  if (draft !== sentFrom) return;
  const sending = send(path, body);
  drawControls();
  await sending;
  drawControls();
}

async function copyCurl() {
  const parts = partsOf(bodyText());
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
    parts.length > 1 ? " Run it in the folder that holds the files." : "",
  ];
  say(`Copied.${advice.join("")}`, "good");
}

function addFiles(chosen) {
  const input = fileInput();
  if (!chosen.length) return;
  if (chosen.length > 1 && !byId("files").multiple) {
    return say(`The input ${input.name} takes one file at a time.`, "bad");
  }
  try {
    draft.typed = attach(bodyText().trim() || "{}", route(), input, chosen, draft.files);
  } catch (error) {
    if (!(error instanceof SyntaxError)) throw error;
    return say("The body is not a JSON object, so the file cannot be added. Fix or reset it.", "bad");
  }
  say("");
  drawBody();
}

editor.addEventListener("input", () => {
  draft.typed = editor.value;
  say("");
  drawControls();
});

editor.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  sendBody();
});

byId("dialects").addEventListener("change", (event) => {
  preferredDialect = event.target.value;
  remember("dialect", preferredDialect);
  showEditor(model);
});

byId("send").addEventListener("click", () => (isSending() ? cancel() : sendBody()));
byId("copy-curl").addEventListener("click", copyCurl);
byId("upload").addEventListener("click", () => byId("files").click());
byId("upload-input").addEventListener("change", drawControls);

byId("unfold").addEventListener("click", () => {
  draft.typed = format(example.body);
  drawBody();
  editor.focus();
});

byId("reset").addEventListener("click", () => {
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
