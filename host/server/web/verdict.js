// What a verify, a repair or a retry has compared and found.
import { session } from "./api.js";
import { count } from "./format.js";
import { repair } from "./run_actions.js";
import { html, useState } from "./vendor.js";
import { Banner, Button, Card, Figures, Notice, Pager, Table, badge, prose } from "./widgets.js";

const [PAGE, MANY_ROWS] = [50, 5000];

/** Rows that were passed over, by why. */
const NOT_COMPARED = {
  in_flight: "have changed since the job's position, so they are compared once it has caught up",
  kept: "are kept in the target although the source lacks them",
  others: "belong to other jobs",
};

/** @param {Json} counts */
const passedOver = (counts) =>
  Object.keys(NOT_COMPARED).reduce((sum, kind) => sum + (counts[kind] ?? 0), 0);

/** @param {Json} counts */
const wrong = ({ missing, extra, differing, rejected }) => missing + extra + differing + rejected;

/** @param {{ run: Run, report: Json, start: import("./run_actions.js").Start }} props */
export function Verdict({ run, report, start }) {
  const figures = {
    Equal: count(report.equal),
    Missing: count(report.missing),
    Extra: count(report.extra),
    Differing: count(report.differing),
    Rejected: count(report.rejected),
    Repaired: count(report.repaired),
    "Not compared": count(passedOver(report)),
    "Tables skipped": count(report.skipped),
  };
  // An earlier release has stored no summary.
  const summary = run.summary ?? `Rows that are wrong: ${count(report.remaining)}.`;
  const reasons = Object.entries(NOT_COMPARED).filter(([kind]) => report[kind] > 0);
  const text = html`<strong>${summary}</strong>${reasons.map(([kind, reason]) => html`<div>${count(report[kind])} ${reason}.</div>`)}`;
  const mayRepair = session.mayWrite && run.action === "verify" && wrong(report) > report.rejected;
  /** @type {Json[]} */
  const tables = report.tables.toSorted(
    (/** @type {Json} */ a, /** @type {Json} */ b) =>
      Number(!!b.skipped) - Number(!!a.skipped) || wrong(b) - wrong(a),
  );
  const targets = tables.map((table) => [
    html`${table.table}${table.skipped && html`<small class="remark warning">Skipped, since ${prose(table.skipped)}</small>`}`,
    table.sink,
    ...[
      table.equal,
      table.missing,
      table.extra,
      table.differing,
      table.rejected,
      table.repaired,
      passedOver(table),
    ].map((rows) => (table.skipped ? "–" : count(rows))),
  ]);
  const differences = tables.flatMap((table) =>
    table.differences.map((/** @type {Json} */ row) => difference(table, row)),
  );
  const unlisted = wrong(report) - differences.length;
  const more =
    session.mayWrite &&
    unlisted > 0 &&
    run.action === "verify" &&
    html`
    <${Button} act=${() => start({ action: "verify", limit: MANY_ROWS })}>Verify again, and list up to ${count(MANY_ROWS)} a table<//>`;
  return html`
    ${
      report.remaining > 0
        ? html`<${Notice} problem=${{ message: summary }}>${mayRepair && html`<${Button} act=${() => repair(start)}>Repair…<//>`}<//>`
        : html`<${Banner} tone=${report.skipped + passedOver(report) > 0 ? "warn" : "good"} text=${text} />`
    }
    <${Figures} figures=${figures} />
    <${Card} title="Targets">
      <${Paged} rows=${targets} empty="There is no table to compare."
        headings=${["Table", "Sink", "#Equal", "#Missing", "#Extra", "#Differing", "#Rejected", "#Repaired", "#Not compared"]} />
    <//>
    ${
      wrong(report) > 0 &&
      html`
      <${Card} title=${`Rows that were found wrong${unlisted > 0 ? `: ${count(differences.length)} of ${count(wrong(report))}` : ""}`} tools=${more}>
        <${Paged} headings=${["Table", "Found", "Key", "Columns"]} rows=${differences} empty="Only the role write sees rows." />
      <//>`
    }`;
}

/** @param {Json} table @param {Json} row */
function difference(table, { kind, key, columns }) {
  const column = (/** @type {Record<string, string>} */ { column, source, target }) =>
    html`<div class="wrap"><strong>${column}</strong> is <code>${source}</code> at the source, and <code>${target}</code> here</div>`;
  return [table.table, badge(kind), html`<code class="wrap">${key}</code>`, columns.map(column)];
}

/** @param {Parameters<typeof Table>[0]} props */
function Paged({ rows, ...table }) {
  const [first, setFirst] = useState(0);
  const end = Math.min(first + PAGE, rows.length);
  return html`
    <${Table} ...${table} rows=${rows.slice(first, end)} />
    <${Pager} label="${count(first + 1)} to ${count(end)} of ${count(rows.length)}"
      back=${first > 0 && (() => setFirst(first - PAGE))} on=${end < rows.length && (() => setFirst(end))} />`;
}
