// Numbers, times and attribute values as text.

/** Unix seconds from 1973 to 2286. Other timestamps are ordinal, and have no date. */
const [MIN_UNIX_TIME, MAX_UNIX_TIME] = [1e8, 1e10];

export const formatNumber = (number) => number.toLocaleString("en");

export const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;

/** Returns the UTC date of ISO text or of Unix seconds, or null if `time` is missing or ordinal. */
export function formatDate(time) {
  const seconds = typeof time === "string" ? Date.parse(time) / 1000 : time;
  if (!(seconds >= MIN_UNIX_TIME && seconds <= MAX_UNIX_TIME)) return null;
  return new Date(seconds * 1000).toLocaleDateString("en", { dateStyle: "medium", timeZone: "UTC" });
}

/** Returns the date and time of ISO text in the browser's time zone, or null if it is missing. */
export const formatTime = (time) =>
  time && new Date(time).toLocaleString("en", { dateStyle: "medium", timeStyle: "short" });

export function formatAttribute(value) {
  if (Array.isArray(value)) return value.join(", ");
  if (typeof value === "boolean") return value ? "yes" : "no";
  return typeof value === "number" ? String(Number(value.toPrecision(12))) : value;
}
