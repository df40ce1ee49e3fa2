// A line over time.
import { html } from "./vendor.js";

const [LEFT, RIGHT, TOP, BOTTOM] = [58, 512, 10, 130];

/** Each point is a time in milliseconds and a value. There is at least one.
 * @param {{ points: [number, number][], format: (value: number) => string }} props */
export function Chart({ points, format }) {
  const most = Math.max(...points.map(([, value]) => value)) || 1;
  const magnitude = 10 ** Math.floor(Math.log10(most));
  const top = magnitude * ([2, 4, 6, 8].find((step) => step * magnitude >= most) ?? 10);
  const [end, latest] = points[points.length - 1];
  const start = Math.min(points[0][0], end - 10_000);
  const x = (/** @type {number} */ time) =>
    LEFT + ((time - start) / (end - start)) * (RIGHT - LEFT);
  const y = (/** @type {number} */ value) => BOTTOM - (value / top) * (BOTTOM - TOP);
  const line = points.map(([time, value]) => `${x(time)} ${y(value)}`).join("L");
  const clock = (/** @type {number} */ time) => new Date(time).toLocaleTimeString("sv");
  const rule = (/** @type {number} */ value) => html`
    <path class="rule" d="M${LEFT} ${y(value)}H${RIGHT}" />
    <text x=${LEFT - 8} y=${y(value) + 4} text-anchor="end">${format(value)}</text>`;
  return html`
    <svg class="chart" viewBox="0 0 520 152" role="img" aria-label="At most ${format(most)}">
      ${[0, top / 2, top].map(rule)}
      <path class="area" d="M${x(points[0][0])} ${BOTTOM}L${line}V${BOTTOM}" />
      <path class="line" d="M${line}" />
      <circle cx=${RIGHT} cy=${y(latest)} r="3" />
      <text x=${LEFT} y=${BOTTOM + 18}>${clock(start)}</text>
      <text x=${RIGHT} y=${BOTTOM + 18} text-anchor="end">${clock(end)}</text>
    </svg>`;
}
