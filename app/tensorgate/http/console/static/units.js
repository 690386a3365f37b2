// Formats numbers for the page.

const whole = new Intl.NumberFormat("en");
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const count = (number) => whole.format(number);
export const brief = (number) => compact.format(number);
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const duration = (seconds) =>
  seconds < 0.9995 ? `${brief(seconds * 1000)} ms` : `${brief(seconds)} s`;

export function size(bytes) {
  if (bytes < 1024) return counted(bytes, "byte");
  return bytes < 1000 * 1024 ? `${brief(bytes / 1024)} KiB` : `${brief(bytes / 1024 ** 2)} MiB`;
}
