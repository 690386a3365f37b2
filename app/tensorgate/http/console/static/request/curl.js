// A request as a command for a POSIX shell.

// Linux refuses an argument of 128 KiB, and a character is up to three bytes of UTF-8.
const LONGEST_ARGUMENT = 40_000;
// A terminal would act on these when the command is pasted.
const CONTROLS = /[\x00-\x09\x0b-\x1f\x7f]/g;

const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** The shell runs printf itself, so its argument may have any length. */
function print(text) {
  const octal = (character) => `\\0${character.charCodeAt(0).toString(8).padStart(3, "0")}`;
  return `printf %b ${quote(text.replaceAll("\\", "\\\\").replace(CONTROLS, octal))}`;
}

const step = (part) =>
  typeof part === "string" ? print(part) : `base64 < ${quote(part.name)} | tr -d '\\n'`;

/** `parts` are text, and `{name}` for a file's base64. The key is left to the variable KEY. */
export function curlCommand(url, parts, { needsKey, streams }) {
  const [text] = parts;
  const isPlain = parts.length === 1 && text.length <= LONGEST_ARGUMENT && !text.match(CONTROLS);
  const curl = [
    `curl ${streams ? "-N " : ""}${quote(url)}`,
    ...(needsKey ? ['-H "Authorization: Bearer $KEY"'] : []),
    "-H 'Content-Type: application/json'",
    isPlain ? `--data-raw ${quote(text)}` : "--data-binary @-",
  ].join(" \\\n  ");
  return isPlain ? curl : `{\n  ${parts.map(step).join("\n  ")}\n} | ${curl}`;
}
