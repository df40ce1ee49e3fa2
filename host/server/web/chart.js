// A line over time.

import { html, svg } from "./dom.js";

const [LEFT, RIGHT, TOP, BOTTOM] = [58, 512, 10, 130];

/** @param {[number, number][]} points Each a time in milliseconds and a value.
 * @param {(value: number) => string} format @param {string} empty */
export function chart(points, format, empty) {
  if (points.length === 0) return html("p", { class: "empty tall" }, empty);
  const most = Math.max(...points.map(([, value]) => value)) || 1;
  const magnitude = 10 ** Math.floor(Math.log10(most));
  const top = magnitude * ([2, 4, 6, 8].find((step) => step * magnitude >= most) ?? 10);
  const end = points[points.length - 1][0];
  const start = Math.min(points[0][0], end - 10_000);
  const x = (/** @type {number} */ time) =>
    LEFT + ((time - start) / (end - start)) * (RIGHT - LEFT);
  const y = (/** @type {number} */ value) => BOTTOM - (value / top) * (BOTTOM - TOP);
  const line = points.map(([time, value]) => `${x(time)} ${y(value)}`).join("L");
  const clock = (/** @type {number} */ time) => new Date(time).toLocaleTimeString("sv");
  return svg(
    "svg",
    {
      class: "chart",
      viewBox: "0 0 520 152",
      role: "img",
      "aria-label": `At most ${format(most)}`,
    },
    [0, top / 2, top].flatMap((value) => [
      svg("path", { class: "rule", d: `M${LEFT} ${y(value)}H${RIGHT}` }),
      svg("text", { x: LEFT - 8, y: y(value) + 4, "text-anchor": "end" }, format(value)),
    ]),
    svg("path", { class: "area", d: `M${x(points[0][0])} ${BOTTOM}L${line}V${BOTTOM}` }),
    svg("path", { class: "line", d: `M${line}` }),
    svg("circle", { cx: RIGHT, cy: y(points[points.length - 1][1]), r: 3 }),
    svg("text", { x: LEFT, y: BOTTOM + 18 }, clock(start)),
    svg("text", { x: RIGHT, y: BOTTOM + 18, "text-anchor": "end" }, clock(end)),
  );
}
