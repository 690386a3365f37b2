// The chosen version and signature of a model: its tensors, and the editor for them.

import { linkTo } from "./address.js";
import { read } from "./api.js";
import { byId, html, redraw, setNotice, setOptions } from "./dom.js";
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

function factsAbout({ platform, execution, instances, max_batch_size, streams }) {
  return [
    platform,
    `${counted(instances, "instance")} (${execution})`,
    max_batch_size ? `batches of up to ${count(max_batch_size)}` : "no batching",
    ...(streams ? ["streams its responses"] : []),
  ];
}

/** `wanted` is the signature that the address names. */
function draw(model, wanted) {
  const facts = model ? factsAbout(model) : [];
  redraw(byId("facts"), facts, () => facts.map((fact) => html("li", {}, fact)));
  byId("served").hidden = !model;
  byId("undescribed").hidden = true;
  if (!model) return;
  const names = model.signatures.map((name) => [name, name]);
  setOptions(byId("signature"), names, model.signature ?? "");
  const isOther = wanted && model.signature !== null && wanted !== model.signature;
  const notice = `This version has no signature "${wanted}", so "${model.signature}" is shown.`;
  setNotice(byId("no-signature"), isOther ? notice : "");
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

function drawUnserved(model, version) {
  byId("unserved").hidden = !version;
  if (!version) return;
  const state = model.versions.find((x) => x.version === version)?.state;
  const cause = state ? `Its state is "${state}".` : "The model has no such version.";
  redraw(byId("unserved"), [model.name, version, cause], () => [
    `Version ${version} does not serve. ${cause} `,
    html("a", { href: linkTo(model.name) }, "Show the model without a version"),
  ]);
}

function drawVersionChoice(served, pinned) {
  const hasRouting = served.some(({ share, is_shadow }) => share !== null || is_shadow);
  const plain = ["", hasRouting ? "As the server routes" : "Latest version"];
  const numbered = served.map(({ version }) => [version, `Version ${version}`]);
  setOptions(byId("version"), [plain, ...numbered], pinned ?? "");
  byId("version").hidden = served.length < 2 && !pinned;
}

let asked = null;
let shownName = null;
let shownChoice = null;

/** Fetches the description only when the choice has changed, or the versions have. */
export async function showSignature(model, { version, signature }, loadsOnDemand) {
  const served = model?.versions.filter(({ load_id }) => load_id !== null) ?? [];
  const choice = JSON.stringify([model?.name, version]);
  // A model that was unloaded on demand comes back at the next request, so its editor stays.
  const comesBack = loadsOnDemand && !served.length && model?.versions.every((x) => !x.reason);
  if (comesBack && choice === shownChoice && !byId("served").hidden) return;
  const isServed = served.some((x) => x.version === version);
  const isUnserved = version && model?.versions.length && !isServed;
  drawUnserved(model, isUnserved ? version : null);
  if (!served.length || isUnserved || shownName !== model.name) draw(null);
  shownName = model?.name;
  shownChoice = choice;
  if (!served.length || isUnserved) {
    asked = null;
    return;
  }
  drawVersionChoice(served, version);

  const query = { name: model.name, signature: signature ?? "", ...(version && { version }) };
  const question = JSON.stringify([query, served]);
  if (asked === question) return;
  asked = question;
  let described;
  try {
    described = await read("model", query);
  } catch (error) {
    if (asked !== question) return;
    asked = null; // The next reading of the server's state asks again.
    setNotice(byId("undescribed"), `The model's signature could not be read: ${error.message}`);
    return;
  }
  if (asked === question) draw(described, signature);
}

/** A server that comes back may hold other models under the same names and numbers. */
export function forgetSignature() {
  asked = null;
}
