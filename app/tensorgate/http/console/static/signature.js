// The chosen version and signature of a model: its tensors, and the editor for them.

import { read } from "./api.js";
import { byId, html, redraw, setOptions, setText } from "./dom.js";
import { showEditor } from "./request/editor.js";
import { count, counted } from "./units.js";

const shapeText = (shape) => (shape ? `[${shape.join(", ")}]` : "any shape");

function classesText({ first, count: total }) {
  const rest = total > first.length ? ` and ${count(total - first.length)} more` : "";
  return `Classes, in order: ${first.join(", ")}${rest}`;
}

function tensorRow({ name, note, forms, classes }) {
  const heading = [html("code", {}, name), note && html("span", { class: "label" }, note)];
  const form = ({ datatype, shape }, index) =>
    html(
      "div",
      {},
      index > 0 && html("span", { class: "quiet" }, "or "),
      html("code", { class: "datatype" }, datatype),
      " ",
      html("code", {}, shapeText(shape)),
    );
  return html(
    "tr",
    {},
    html("th", { scope: "row" }, ...heading),
    html("td", {}, ...forms.map(form), classes && html("small", {}, classesText(classes))),
  );
}

function tensorTable(caption, tensors, classes) {
  const none = html("tr", {}, html("td", { class: "quiet" }, "None are declared."));
  const rows = html("tbody", {}, ...tensors.map(tensorRow), !tensors.length && none);
  const table = html("table", {}, html("caption", {}, caption), rows);
  const footer = classes && html("p", { class: "pane-note" }, classesText(classes));
  return html("div", { class: "card tensors" }, table, footer);
}

function factsAbout({ platform, device, execution, instances, max_batch_size, streams }) {
  return [
    platform,
    ...(device ? [`on ${device.replaceAll(",", ", ")}`] : []),
    `${counted(instances, "instance")} (${execution})`,
    max_batch_size ? `batches of up to ${count(max_batch_size)}` : "no batching",
    ...(streams ? ["streams its responses"] : []),
  ];
}

function draw(model) {
  const facts = model ? factsAbout(model) : [];
  redraw(byId("facts"), facts, () => facts.map((fact) => html("li", {}, fact)));
  byId("served").hidden = !model;
  byId("undescribed").hidden = true;
  if (!model) return;
  const names = model.signatures.map((name) => [name, name]);
  setOptions(byId("signature"), names, model.signature ?? "");
  redraw(byId("unusable"), model.unusable, () =>
    model.unusable.map((reason) => html("p", { class: "notice busy" }, reason)),
  );
  byId("tensors").hidden = byId("try").hidden = model.signature === null;
  if (model.signature === null) return;
  redraw(byId("tensors"), [model.inputs, model.outputs, model.classes], () => [
    tensorTable("Inputs", model.inputs),
    tensorTable("Outputs", model.outputs, model.classes),
  ]);
  showEditor(model);
}

let asked = null;
let shownName = null;

/** Fetches the description only when the choice has changed, or its version was reloaded. */
export async function showSignature(model, choice) {
  const served = model?.versions.filter(({ load_id }) => load_id !== null) ?? [];
  const pinned = served.find(({ version }) => version === choice.get("version"));
  if (shownName !== model?.name || !served.length) draw(null);
  shownName = model?.name;
  if (!served.length) {
    asked = null;
    return;
  }
  const numbered = served.map(({ version }) => [version, `Version ${version}`]);
  setOptions(byId("version"), [["", "Latest version"], ...numbered], pinned?.version ?? "");
  byId("version").hidden = served.length < 2 && !pinned;

  const query = { name: model.name, signature: choice.get("signature") ?? "" };
  if (pinned) query.version = pinned.version;
  const question = JSON.stringify([query, (pinned ?? served[0]).load_id]);
  if (asked === question) return;
  asked = question;
  let described;
  try {
    described = await read("model", query);
  } catch (error) {
    if (asked !== question) return;
    asked = null; // The next reading of the server's state asks again.
    setText(byId("undescribed"), `The model's signature could not be read: ${error.message}`);
    byId("undescribed").hidden = false;
    return;
  }
  if (asked === question) draw(described);
}

/** A server that comes back may hold other models under the same names and numbers. */
export function forgetSignature() {
  asked = null;
}
