// Formats values for display. Durations and sizes have the same format as on the command line.

// Control characters, and those that hide or reorder text. The two joiners are excluded, since Persian and Indic
// scripts need them.
const INVISIBLE_CHARACTERS = /(?![\n\t\u200c\u200d])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu;
const NUMBER_FORMAT = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const TIME_FORMAT = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const DATE_TIME_FORMAT = new Intl.DateTimeFormat("sv", { dateStyle: "short", timeStyle: "medium" });
const DURATION_UNITS = [
  ["d", 86400],
  ["h", 3600],
  ["m", 60],
  ["s", 1],
];

/** Replaces each invisible character with its escape sequence. */
export const escapeInvisible = (text) =>
  text.replace(INVISIBLE_CHARACTERS, (character) => `\\u{${character.codePointAt(0).toString(16)}}`);
export const formatNumber = (value) => NUMBER_FORMAT.format(value);
export const formatCount = (count, singular, plural = `${singular}s`) =>
  `${formatNumber(count)} ${count === 1 ? singular : plural}`;
export const formatTime = (time) => TIME_FORMAT.format(new Date(time));
export const formatDateTime = (time) => DATE_TIME_FORMAT.format(new Date(time));
export const truncateText = (text, maxLength = 240) =>
  text.length > maxLength ? `${text.slice(0, maxLength).toWellFormed()}…` : text;
export const compareNames = new Intl.Collator("en", { numeric: true }).compare;

/** Formats `seconds` with at most two units, as in "2h5m". */
export function formatDuration(seconds) {
  if (seconds < 1) return seconds >= 0.001 ? `${Math.floor(seconds * 1000)}ms` : "0s";
  const unitIndex = DURATION_UNITS.findIndex(([, unitSeconds]) => seconds >= unitSeconds);
  const [[majorUnit, unitSeconds], [minorUnit, minorSeconds] = []] = DURATION_UNITS.slice(unitIndex);
  const minorCount = Math.floor((seconds % unitSeconds) / minorSeconds);
  return `${Math.floor(seconds / unitSeconds)}${majorUnit}${minorCount ? minorCount + minorUnit : ""}`;
}

/** Formats the interval in whole seconds. `from` and `to` are dates, or times in milliseconds. */
export const formatInterval = (from, to) => formatDuration(Math.round((new Date(to) - new Date(from)) / 1000));
export const formatAge = (seconds) => (seconds == null ? null : formatDuration(Math.round(seconds)));

export function formatSize(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 5);
  return formatNumber(bytes / 1024 ** power) + ["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power];
}
