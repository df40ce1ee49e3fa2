// Numbers, sizes and times as text.

/** @param {number} number */
export const count = (number) => Math.round(number).toLocaleString("en");

/** In the browser's time zone, which it names. @param {string | null} time */
export const when = (time) =>
  time ? `${new Date(time).toLocaleString("sv")} ${zone(new Date(time))}` : "–";

const ZONE = new Intl.DateTimeFormat("en", { timeZoneName: "short" });

/** @param {Date} time */
const zone = (time) => ZONE.formatToParts(time).find((part) => part.type === "timeZoneName")?.value;

/** @param {number} seconds */
export function span(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172_800 ? `${(seconds / 3600).toFixed(1)} h` : `${count(seconds / 86_400)} days`;
}

/** @param {number} bytes */
export function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(bytes || 1) / 10));
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${["B", "KB", "MB", "GB"][power]}`;
}

/** @param {Run} run */
export function duration({ started_at, ended_at }) {
  const end = ended_at ? Date.parse(ended_at) : Date.now();
  return started_at ? span(Math.max(0, end - Date.parse(started_at)) / 1000) : "–";
}

/** A token's name without its id. @param {string | null} actor */
export const who = (actor) => actor?.replace(/ \(\w+\)$/, "") ?? "–";

/** The parts of a field that takes a list. @param {string} text @param {RegExp} [separator] */
export const listOf = (text, separator = /\n/) =>
  text
    .split(separator)
    .map((part) => part.trim())
    .filter(Boolean);

/** Lines of the form `name = value`. @param {string} text @param {string} label */
export function pairsOf(text, label) {
  const pairs = listOf(text).map((line) => {
    const [, name, value] = /^(.+?)\s*=\s*(.+)$/.exec(line) ?? [];
    if (!name) throw { message: `${label}: \`${line}\` is not of the form \`name = value\`` };
    return [name, value];
  });
  return Object.fromEntries(pairs);
}
