// Files in a request. The editor shows one as {"b64": "@photo.jpg"}, since megabytes of base64
// would bury the rest; no real base64 has an @.

import { parse, quoted, unparse } from "../json.js";

const MENTION = /(?<=\{\s*"b64"\s*:\s*)("@(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[\da-fA-F]{4})*")/;
const [B64, INPUTS, INSTANCES, NAME] = ["b64", "inputs", "instances", "name"].map(quoted);

/** The body as runs of text, with a `{name}` wherever a file's base64 belongs. */
export function partsOf(text) {
  if (!text.includes('"@')) return [text];
  const pieces = text.split(MENTION);
  return pieces.map((piece, index) => {
    if (index % 2) return { name: JSON.parse(piece).slice(1) };
    return `${index ? '"' : ""}${piece}${index < pieces.length - 1 ? '"' : ""}`;
  });
}

export const namesIn = (text) => partsOf(text).flatMap((part) => part.name ?? []);

function base64Of(file) {
  if (!file.size) return "";
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.slice(reader.result.lastIndexOf(",") + 1));
    reader.onerror = () => reject(new Error(`${file.name} cannot be read. Choose it again.`));
    reader.readAsDataURL(file);
  });
}

function fileCalled(name, files) {
  if (files.has(name)) return files.get(name);
  throw new Error(`The request mentions ${name}, which this page does not hold. Choose it.`);
}

/** What is sent. `files` maps names to files. */
export async function bodyOf(text, files) {
  const content = (x) => (typeof x === "string" ? x : base64Of(fileCalled(x.name, files)));
  return new Blob(await Promise.all(partsOf(text).map(content)));
}

/** Like `partsOf`, with each file's own name. Files that share a name cannot be read from one
 * folder, so their base64 is given as text. */
export function partsOnDisk(text, files) {
  const used = [...new Set(namesIn(text))].map((name) => fileCalled(name, files));
  const onDisk = (part) => {
    if (typeof part === "string") return part;
    const file = files.get(part.name);
    const hasTwin = used.some((other) => other !== file && other.name === file.name);
    return hasTwin ? base64Of(file) : { name: file.name };
  };
  return Promise.all(partsOf(text).map(onDisk));
}

const isObject = (node) => typeof node === "object" && !Array.isArray(node);
const isNamed = (node) => isObject(node) && !(B64 in node);

/** The files lie along the first axis that has room for them. */
function shapeFor(declared, count) {
  const axis = Math.max(0, declared?.findIndex((size) => size !== 1) ?? 0);
  return (declared ?? [-1]).map((_, index) => (index === axis ? count : 1));
}

function nested(elements, [size, ...inner]) {
  if (size === undefined) return elements[0];
  return size === 1 ? [nested(elements, inner)] : elements.map((x) => nested([x], inner));
}

function placeInV2(body, name, shape, elements) {
  const entries = Array.isArray(body[INPUTS]) ? body[INPUTS] : (body[INPUTS] = []);
  const index = entries.findIndex((entry) => entry[NAME] === name);
  entries[index < 0 ? entries.length : index] = {
    [NAME]: name,
    [quoted("datatype")]: quoted("BYTES"),
    [quoted("shape")]: shape.map(String),
    [quoted("data")]: elements,
  };
}

function placeInPredict(body, name, value) {
  const rows = body[INSTANCES];
  if (Array.isArray(rows) && isNamed(rows[0])) {
    // Each row keeps its other inputs, and those that get no new file stay as they are.
    [value].flat().forEach((cell, index) => {
      rows[index] = { ...(isNamed(rows[index]) ? rows[index] : rows[0]), [name]: cell };
    });
  } else if (rows) {
    body[INSTANCES] = value;
  } else {
    body[INPUTS] = { ...(isNamed(body[INPUTS]) && body[INPUTS]), [name]: value };
  }
}

/** `text` with the files called `names` as the value of `input`. Throws SyntaxError. */
export function withFiles(text, route, input, names) {
  const body = parse(text);
  if (!isObject(body)) throw new SyntaxError("the body is not an object");
  const elements = names.map((name) => ({ [B64]: quoted(`@${name}`) }));
  const [name, shape] = [quoted(input.name), shapeFor(input.shape, names.length)];
  if (route === "infer") placeInV2(body, name, shape, elements);
  else if (route === "predict") placeInPredict(body, name, nested(elements, shape));
  else body[name] = nested(elements, shape);
  return unparse(body);
}

/** Like `withFiles`, and adds the `chosen` to `files` under names that no other input uses. */
export function attach(text, route, input, chosen, files) {
  const taken = new Set(namesIn(withFiles(text, route, input, chosen.map(() => ""))));
  const names = chosen.map((file) => {
    let name = file.name;
    for (let copy = 2; taken.has(name) && files.has(name); copy++) name = `${copy}-${file.name}`;
    taken.add(name);
    files.set(name, file);
    return name;
  });
  return withFiles(text, route, input, names);
}
