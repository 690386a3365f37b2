// All text reaches the page through these, as text nodes. The page's policy forbids innerHTML.

export const byId = (id) => document.getElementById(id);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter(Boolean));
  return node;
}

/** Children that are false, null or "" are left out. */
export const html = (tag, attributes = {}, ...children) =>
  filled(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Writing the same text again would drop the user's selection, and be read aloud once more. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Show `text` in `node`, which is hidden if there is none. */
export function setNotice(node, text) {
  setText(node, text);
  node.hidden = !text;
}

/** A double click counts as one click. */
export function onClick(node, act) {
  node.addEventListener("click", ({ detail }) => detail !== 2 && act());
}

const drawnFrom = new WeakMap();

/** Replace the children with `draw()`, unless they were drawn from the same data. */
export function redraw(node, data, draw) {
  const text = JSON.stringify(data);
  if (drawnFrom.get(node) === text) return;
  drawnFrom.set(node, text);
  node.replaceChildren(...draw());
}

const childrenByName = new WeakMap();

/** Keep one child for each of the sorted `items`. Those that stay are not moved, so keep focus. */
export function syncChildren(parent, items, create, update) {
  const before = childrenByName.get(parent) ?? new Map();
  const now = new Map(items.map((item) => [item.name, before.get(item.name) ?? create(item)]));
  childrenByName.set(parent, now);
  for (const [name, child] of before) if (!now.has(name)) child.remove();
  let next = parent.firstChild;
  for (const item of items) {
    const child = now.get(item.name);
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
    update(child, item);
  }
}

/** `options` are pairs of value and text. A list with only one option is hidden. */
export function setOptions(select, options, chosen) {
  redraw(select, options, () => options.map(([value, text]) => html("option", { value }, text)));
  if (select.value !== chosen) select.value = chosen;
  select.hidden = options.length < 2;
}
