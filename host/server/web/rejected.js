// The rows that a pipeline has set aside, and that have not arrived since.
import { get } from "./api.js";
import { count } from "./format.js";
import { LIVE, loaded, useLoad } from "./loading.js";
import { starter } from "./run_actions.js";
import { html, useState } from "./vendor.js";
import { Button, Card, Field, Pager, Table, prose, typed, valueOf } from "./widgets.js";

const PAGE = 25;

/** With `run`, it starts with the rows of that run, which has `rejected` so many in all.
 * @param {{ pipeline: string, run?: string, rejected?: number }} props */
export function RejectedRows({ pipeline, run = "", rejected }) {
  const [filter, setFilter] = useState({ run, table: "", search: "" });
  // A page of wide rows ends early, so each page's start is remembered.
  const [starts, setStarts] = useState([0]);
  const [tables, setTables] = useState(/** @type {Record<string, number>} */ ({}));
  const after = starts.at(-1) ?? 0;
  async function load() {
    const found = await get(["pipelines", pipeline, "rejected"], { ...filter, after, limit: PAGE });
    setTables(found.tables);
    if (after > 0 && found.rows.length === 0) setStarts([0]);
    return found;
  }
  const loading = useLoad(load, [filter, after], 3 * LIVE);
  const total = Object.values(tables).reduce((sum, rows) => sum + rows, 0);
  const narrow = (/** @type {keyof typeof filter} */ name) =>
    typed((value) => {
      setFilter({ ...filter, [name]: value });
      setStarts([0]);
    });
  const names = new Set([...Object.keys(tables), filter.table].filter(Boolean));
  const tools =
    (total > 0 || filter.table || filter.search) &&
    html`
    ${
      run &&
      html`<${Field} label="Of" choices=${[
        [run, "this run"],
        ["", "all runs"],
      ]} value=${filter.run} onChange=${narrow("run")} />`
    }
    <${Field} label="Table" value=${filter.table} onChange=${narrow("table")}
      choices=${[["", "all"], ...[...names].map((name) => [name, `${name} (${count(tables[name] ?? 0)})`])]} />
    <${Field} label="Search" type="search" placeholder="a value or a reason" value=${filter.search} onInput=${narrow("search")} />
    <${Button} kind="primary" act=${() => starter(pipeline)({ action: "retry" })}>Retry all<//>`;
  const empty =
    total === 0
      ? `No rejected row is waiting${rejected ? ` any more, of the ${count(rejected)} that this run has set aside` : ""}.`
      : `None matches. The pipeline has ${count(total)} in all.`;
  return html`
    <${Card} title="Rejected rows" tools=${tools}>
      ${loaded(
        loading,
        ({ rows, matching }) => html`
        <${Table} headings=${["Table", "Reason", "Row"]} rows=${rows.map(row)} empty=${empty} />
        <${Pager} label="${count(after + 1)} to ${count(after + rows.length)} of ${count(matching)}"
          back=${after > 0 && (() => setStarts(starts.slice(0, -1)))}
          on=${after + rows.length < matching && (() => setStarts([...starts, after + rows.length]))} />`,
      )}
    <//>`;
}

/** @param {Json} letter */
function row({ database, table, sink, reason, stack = [], values }) {
  const chip = (/** @type {[string, Json]} */ [name, value]) =>
    html`<code class="chip">${name}: ${valueOf(value === null || typeof value === "string" ? value : JSON.stringify(value))}</code>`;
  return [
    html`${database}.${table}<small class="remark">for ${sink}</small>`,
    html`<span class="wrap">${prose(reason)}</span>${stack.length > 0 && html`<details><summary>Stack</summary><pre>${stack.join("\n")}</pre></details>`}`,
    Object.entries(values).map(chip),
  ];
}
