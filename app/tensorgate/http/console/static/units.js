// Formats numbers for the page.

const whole = new Intl.NumberFormat("en");
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const count = (number) => whole.format(number);
export const brief = (number) => compact.format(number);
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const perSecond = (rate) => `${brief(rate)}/s`;
export const devices = (list) => list.replaceAll(",", ", ");

/** `format(value)`, or a dash if nothing was measured. */
export const orDash = (format, value) => (typeof value === "number" ? format(value) : "–");

export const duration = (seconds) =>
  seconds < 0.9995 ? `${brief(seconds * 1000)} ms` : `${brief(seconds)} s`;

/** Only all is 100% and only none is 0%, since one wrong answer in a million matters. */
export function percent(part, total) {
  const value = (100 * part) / total;
  if (value > 0 && value < 0.1) return "<0.1%";
  return value > 99.9 && value < 100 ? ">99.9%" : `${brief(Number(value.toFixed(1)))}%`;
}

export function size(bytes) {
  if (bytes < 1024) return counted(bytes, "byte");
  return bytes < 1000 * 1024 ? `${brief(bytes / 1024)} KiB` : `${brief(bytes / 1024 ** 2)} MiB`;
}
