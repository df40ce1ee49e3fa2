// A plan as a graph from source tables through components to targets, with one target's details.

import { card, count, fill, html, notice, svg, table } from "./dom.js";

const [ROW, HEIGHT, WIDTH, PITCH, MOST_TARGETS, MOST_SOURCES] = [58, 46, 260, 370, 25, 40];

/** @param {any} plan @param {Promise<any>} preview */
export function planView(plan, preview) {
  const [graph, details] = [html("div", { class: "scroll" }), html("div")];
  const search = html("input", {
    type: "search",
    placeholder: "Find a table",
    "aria-label": "Find a table",
  });
  let chosen = plan.tables[0];

  /** @param {any} target */
  function choose(target) {
    chosen = target;
    const matches = plan.tables.filter((/** @type {any} */ planned) =>
      [planned.table, ...planned.sources].some((name) => name.includes(search.value)),
    );
    const more =
      matches.length > MOST_TARGETS &&
      html(
        "p",
        { class: "note" },
        `The first ${MOST_TARGETS} of ${count(matches.length)} targets.`,
      );
    fill(graph, draw(plan.sources, matches.slice(0, MOST_TARGETS), chosen, choose), more);
    fill(details, chosen && describe(chosen, preview));
  }

  search.oninput = () => choose(chosen);
  choose(chosen);
  const warnings = plan.warnings.map((/** @type {string} */ text) =>
    html("p", { class: "warning" }, text),
  );
  return html(
    "div",
    {},
    card(["Plan", plan.tables.length > 8 && search], warnings, graph),
    details,
  );
}

/** @param {any[]} allSources @param {any[]} targets @param {any} chosen @param {(target: any) => void} choose */
function draw(allSources, targets, chosen, choose) {
  // In their targets' order, so that few edges cross.
  const feeding = [...new Set(targets.flatMap((target) => target.sources))].slice(0, MOST_SOURCES);
  const sources = feeding.flatMap((name) => allSources.filter((source) => source.table === name));
  const chainOf = (/** @type {any} */ source) => source.components.join(" → ");
  const chains = [...new Set(sources.map(chainOf).filter(Boolean))];
  const rows = Math.max(sources.length, targets.length);
  const sourceY = (/** @type {any} */ source) =>
    (sources.indexOf(source) + (rows - sources.length) / 2) * ROW;
  const targetY = (/** @type {any} */ target) =>
    (targets.indexOf(target) + (rows - targets.length) / 2) * ROW;
  // Level with its first source, so that no straight edge runs behind it.
  const chainY = (/** @type {string} */ chain) =>
    sourceY(sources.find((source) => chainOf(source) === chain));

  const edges = targets.flatMap((target) =>
    sources
      .filter((source) => target.sources.includes(source.table))
      .map((source) => {
        const [start, end] = [sourceY(source), targetY(target)].map((y) => y + HEIGHT / 2);
        const middle = chainOf(source) ? chainY(chainOf(source)) + HEIGHT / 2 : start;
        const curve = (
          /** @type {number} */ x,
          /** @type {number} */ from,
          /** @type {number} */ to,
        ) => `C${x + 55} ${from} ${x + 55} ${to} ${x + PITCH - WIDTH} ${to}`;
        const d = `M${WIDTH} ${start}${curve(WIDTH, start, middle)}H${PITCH + WIDTH}${curve(PITCH + WIDTH, middle, end)}`;
        return svg("path", { d, class: target === chosen && "chosen" });
      }),
  );
  const targetNodes = targets.map((target) => {
    const state = target.preparations.length ? "changed first" : target.exists ? "exists" : "new";
    const element = node(
      2,
      targetY(target),
      target.table,
      `${target.sink} · ${state}`,
      target === chosen ? "target chosen" : "target",
    );
    element.setAttribute("tabindex", "0");
    element.setAttribute("role", "button");
    element.onclick = () => choose(target);
    element.onkeydown = (event) => event.key === "Enter" && choose(target);
    return element;
  });
  return svg(
    "svg",
    { class: "graph", viewBox: `-2 -2 ${2 * PITCH + WIDTH + 4} ${Math.max(rows, 1) * ROW - 8}` },
    edges,
    sources.map((source) =>
      node(
        0,
        sourceY(source),
        source.table,
        source.estimated_rows ? `about ${count(source.estimated_rows)} rows` : "source table",
        "source",
      ),
    ),
    chains.map((chain) => node(1, chainY(chain), chain, "component", "component")),
    targetNodes,
  );
}

/** @param {number} column @param {number} y @param {string} name @param {string} detail @param {string} kind */
function node(column, y, name, detail, kind) {
  const short = (/** @type {string} */ text) => (text.length > 28 ? `${text.slice(0, 27)}…` : text);
  return svg(
    "g",
    { class: kind, transform: `translate(${column * PITCH} ${y})` },
    svg("title", {}, name),
    svg("rect", { width: WIDTH, height: HEIGHT, rx: 8 }),
    svg("text", { x: 12, y: 19 }, short(name)),
    svg("text", { x: 12, y: 36, class: "detail" }, short(detail)),
  );
}

/** @param {any} target @param {Promise<any>} preview */
function describe(target, preview) {
  const columns = target.columns.map((/** @type {any} */ { name, type, nullable }) => [
    html("code", {}, name),
    type,
    target.key.includes(name) ? "key" : nullable ? "" : "not null",
  ]);
  const rows = html("div", {}, html("p", { class: "empty" }, "Reading the first rows…"));
  const cell = (/** @type {string | null} */ value) =>
    value === null ? html("i", {}, "NULL") : value.slice(0, 200) + (value.length > 200 ? "…" : "");
  preview.then(
    ({ tables }) => {
      const previewed = tables.find(
        (/** @type {any} */ { table, sink }) => table === target.table && sink === target.sink,
      );
      const headings =
        previewed?.columns.map((/** @type {any} */ column) => `\u200b${column.name}`) ?? [];
      fill(
        rows,
        table(
          headings,
          previewed?.rows.map((/** @type {any[]} */ row) => row.map(cell)) ?? [],
          "None of the sources' first rows goes here.",
        ),
      );
    },
    (problem) => fill(rows, notice(problem)),
  );
  const steps =
    target.preparations.length > 0 &&
    html("p", { class: "warning" }, `A run first ${target.preparations.join(", then ")}.`);
  const ddl = html(
    "details",
    {},
    html("summary", {}, `As stored in ${target.location}`),
    html("pre", {}, target.ddl.join("\n")),
  );
  return html(
    "div",
    { class: "pair uneven" },
    card(target.table, steps, table(["Column", "Type", ""], columns, ""), ddl),
    card("First rows", rows),
  );
}
