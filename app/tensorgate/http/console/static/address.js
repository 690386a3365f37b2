// The model, version and signature are in the address, for links and the Back button.

const partsOf = (url) => new URLSearchParams(url.hash.slice(1));

/** With no model, the page is that of all models. */
export const choiceIn = (url = location) => ({ model: "", ...Object.fromEntries(partsOf(url)) });

export const linkTo = (model) => `#${new URLSearchParams({ model })}`;

/** Set the version or the signature, or remove it if `value` is empty. */
export function choose(part, value) {
  const parts = partsOf(location);
  if (value) parts.set(part, value);
  else parts.delete(part);
  location.replace(`#${parts}`);
}
