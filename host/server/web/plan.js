// A plan as a graph from source tables through components to targets, with one target's details.
import { count } from "./format.js";
import { loaded, useLoad } from "./loading.js";
import { html, useState } from "./vendor.js";
import { Banner, Card, Field, Grid, Notice, Table, typed } from "./widgets.js";

const [ROW, HEIGHT, WIDTH, PITCH, MOST_TARGETS, MOST_SOURCES] = [58, 46, 260, 370, 25, 40];

/** @param {{ plan: Json, preview: Promise<Json> }} props */
export function Plan({ plan, preview }) {
  /** @type {Json[]} */
  const tables = plan.tables;
  const [search, setSearch] = useState("");
  const [chosen, choose] = useState(tables[0]);
  const matches = tables.filter((target) =>
    [target.table, ...target.sources].some((name) => name.includes(search)),
  );
  const tools =
    tables.length > 8 &&
    html`<${Field} label="Find a table" type="search" value=${search} onInput=${typed(setSearch)} />`;
  return html`
    <${Card} title="Plan" tools=${tools}>
      ${plan.warnings.map((/** @type {string} */ text) => html`<${Banner} tone="warn" text=${text} />`)}
      <div class="scroll">
        <${Graph} allSources=${plan.sources} targets=${matches.slice(0, MOST_TARGETS)} chosen=${chosen} choose=${choose} />
      </div>
      ${matches.length > MOST_TARGETS && html`<small>The first ${MOST_TARGETS} of ${count(matches.length)} targets.</small>`}
    <//>
    ${chosen && html`<${Target} target=${chosen} preview=${preview} />`}`;
}

/** @param {{ allSources: Json[], targets: Json[], chosen: Json, choose: (target: Json) => void }} props */
function Graph({ allSources, targets, chosen, choose }) {
  // In their targets' order, so that few edges cross.
  const feeding = [...new Set(targets.flatMap((target) => target.sources))].slice(0, MOST_SOURCES);
  const sources = feeding.flatMap((name) => allSources.filter((source) => source.table === name));
  const chainOf = (/** @type {Json} */ source) => source.components.join(" → ");
  const chains = [...new Set(sources.map(chainOf).filter(Boolean))];
  const rows = Math.max(sources.length, targets.length, 1);
  const sourceY = (/** @type {Json} */ source) =>
    (sources.indexOf(source) + (rows - sources.length) / 2) * ROW;
  const targetY = (/** @type {Json} */ target) =>
    (targets.indexOf(target) + (rows - targets.length) / 2) * ROW;
  // Level with its first source, so that no straight edge runs behind it.
  const chainY = (/** @type {string} */ chain) =>
    sourceY(sources.find((source) => chainOf(source) === chain));
  /** @param {number} x @param {number} from @param {number} to */
  const curve = (x, from, to) => `C${x + 55} ${from} ${x + 55} ${to} ${x + PITCH - WIDTH} ${to}`;
  /** @param {Json} source @param {Json} target */
  function edge(source, target) {
    const [start, end] = [sourceY(source), targetY(target)].map((y) => y + HEIGHT / 2);
    const middle = chainOf(source) ? chainY(chainOf(source)) + HEIGHT / 2 : start;
    const line = `M${WIDTH} ${start}${curve(WIDTH, start, middle)}H${PITCH + WIDTH}${curve(PITCH + WIDTH, middle, end)}`;
    return html`<path d=${line} class=${target === chosen ? "chosen" : ""} />`;
  }
  const edges = targets.flatMap((target) =>
    sources
      .filter((source) => target.sources.includes(source.table))
      .map((source) => edge(source, target)),
  );
  const sourceNode = (/** @type {Json} */ source) => html`
    <${Node} class="source" column=${0} y=${sourceY(source)} name=${source.table}
      detail=${source.estimated_rows ? `about ${count(source.estimated_rows)} rows` : "source table"} />`;
  const chainNode = (/** @type {string} */ chain) =>
    html`<${Node} class="component" column=${1} y=${chainY(chain)} name=${chain} detail="component" />`;
  const targetNode = (/** @type {Json} */ target) => html`
    <${Node} class="target ${target === chosen ? "chosen" : ""}" column=${2} y=${targetY(target)} name=${target.table}
      detail="${target.sink} · ${target.preparations.length ? "changed first" : target.exists ? "exists" : "new"}"
      tabindex="0" role="button" onClick=${() => choose(target)}
      onKeyDown=${(/** @type {KeyboardEvent} */ event) => event.key === "Enter" && choose(target)} />`;
  return html`
    <svg class="graph" viewBox="-2 -2 ${2 * PITCH + WIDTH + 4} ${rows * ROW - 8}">
      ${edges}${sources.map(sourceNode)}${chains.map(chainNode)}${targets.map(targetNode)}
    </svg>`;
}

/** @param {{ column: number, y: number, name: string, detail: string }} props */
function Node({ column, y, name, detail, ...attributes }) {
  const short = (/** @type {string} */ text) => (text.length > 28 ? `${text.slice(0, 27)}…` : text);
  return html`
    <g transform="translate(${column * PITCH} ${y})" ...${attributes}>
      <title>${name}</title>
      <rect width=${WIDTH} height=${HEIGHT} rx="8" />
      <text x="12" y="19">${short(name)}</text>
      <text x="12" y="36" class="detail">${short(detail)}</text>
    </g>`;
}

/** @param {{ target: Json, preview: Promise<Json> }} props */
function Target({ target, preview }) {
  const columns = target.columns.map((/** @type {Json} */ { name, type, nullable }) => [
    html`<code>${name}</code>`,
    type,
    target.key.includes(name) ? "key" : nullable ? "" : "not null",
  ]);
  /** @param {{ tables: Json[], problem?: Problem }} answer */
  function firstRows({ tables, problem }) {
    if (problem) return html`<${Notice} problem=${problem} />`;
    const found = tables.find(({ table, sink }) => table === target.table && sink === target.sink);
    return html`<${Grid} columns=${found?.columns} rows=${found?.rows ?? []} empty="None of the sources' first rows goes here." />`;
  }
  return html`
    <div class="pair uneven">
      <${Card} title=${target.table}>
        ${target.preparations.length > 0 && html`<${Banner} tone="warn" text=${`A run first ${target.preparations.join(", then ")}.`} />`}
        <${Table} headings=${["Column", "Type", ""]} rows=${columns} />
        <details><summary>As stored in ${target.location}</summary><pre>${target.ddl.join("\n")}</pre></details>
      <//>
      <${Card} title="First rows">${loaded(
        useLoad(() => preview),
        firstRows,
      )}<//>
    </div>`;
}
