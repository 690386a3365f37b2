// JSON, handled as text. JSON.parse would round 64-bit integers, refuse NaN and reorder keys.

// A string may lack its end, as in a reply that was cut short.
const TOKEN = /"[^"\\]*(?:\\[^]?[^"\\]*)*"?|[{}[\],:]|[^\s"{}[\],:]+/g;
const WIDTH = 58;

const opens = (token) => token === "{" || token === "[";
const closes = (token) => token === "}" || token === "]";
const isMark = (token) => opens(token) || closes(token) || token === "," || token === ":";

export const tokensOf = (text) => text.match(TOKEN) ?? [];

/** Where the container that opens at `start` ends, if it fits in `room` columns; else 0. */
function endOnOneLine(tokens, start, room) {
  for (let index = start, depth = 0; index < tokens.length; index++) {
    const token = tokens[index];
    room -= token.length + (token === "," || token === ":");
    depth += opens(token) - closes(token);
    if (room < 0) break;
    if (depth === 0) return index;
  }
  return 0;
}

/** The same tokens with white space between them. A long list of values fills its lines. */
export function layOut(tokens) {
  const pieces = [];
  const open = [];
  let column = 0;
  let oneLineUntil = -1;

  function put(piece) {
    pieces.push(piece);
    column += piece.length;
  }

  function breakLine() {
    put(`\n${"  ".repeat(Math.min(open.length, WIDTH))}`);
    column = pieces.at(-1).length - 1;
  }

  tokens.forEach((token, index) => {
    const [previous, next = ""] = [tokens[index - 1], tokens[index + 1]];
    if (index > oneLineUntil && opens(token)) {
      oneLineUntil = closes(next) ? index + 1 : endOnOneLine(tokens, index, WIDTH - column) || -1;
    }
    const isOnOneLine = index <= oneLineUntil;
    if (closes(token) && !isOnOneLine) {
      open.pop();
      breakLine();
    }
    put(token);
    if (opens(token) && !isOnOneLine) {
      open.push(token);
      breakLine();
    } else if (token === ",") {
      const isAmongValues = open.at(-1) === "[" && !closes(previous) && !opens(next);
      if (isOnOneLine || (isAmongValues && column + next.length < WIDTH)) put(" ");
      else breakLine();
    } else if (token === ":" || (next && !isMark(token) && !isMark(next))) {
      put(" ");
    }
  });
  return pieces;
}

/** Text as `parse` holds it, whether key or value. */
export const quoted = (text) => JSON.stringify(text);

/** A tree whose keys and leaves are their own source text. Throws SyntaxError. */
export function parse(text) {
  const source = (token) => (token.startsWith('"') ? quoted(JSON.parse(token)) : token);
  const tokens = tokensOf(text).map((token) => (isMark(token) ? token : quoted(source(token))));
  return JSON.parse(tokens.join(""));
}

function write(tree) {
  if (typeof tree === "string") return tree;
  if (Array.isArray(tree)) return `[${tree.map(write)}]`;
  return `{${Object.entries(tree).map(([key, value]) => `${key}:${write(value)}`)}}`;
}

export const format = (text) => layOut(tokensOf(text)).join("");
export const unparse = (tree) => format(write(tree));
