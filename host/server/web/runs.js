// The list of runs.
import { get, overview } from "./api.js";
import { count, duration, when, who } from "./format.js";
import { LIVE, loaded, useLoad, usePages } from "./loading.js";
import { stateOf } from "./run_actions.js";
import { html, useState } from "./vendor.js";
import { Card, Field, Header, Pager, Table, prose, typed } from "./widgets.js";

const STATES = ["queued", "running", "paused", "finished", "failed", "canceled"];
const ACTIONS = ["run", "verify", "repair", "retry", "backfill", "drop-slot"];

/** Why a run waits or has failed, or what it has found. @param {Run} run */
export function remarkOn(run) {
  const remark = run.waiting ?? run.summary ?? run.error?.message;
  return remark && html`<small class="remark">${prose(remark)}</small>`;
}

export const RunsPage = () => html`<${Header} title="Runs" /><${RunList} />`;

/** @param {{ pipeline?: string }} props Without one, the user chooses. */
export function RunList({ pipeline }) {
  const [filter, setFilter] = useState({ pipeline: pipeline ?? "", state: "", action: "" });
  const pipelines = useLoad(async () => (pipeline ? [] : overview())).data ?? [];
  const isSearch = Object.values(filter).some(Boolean);
  /** @type {(page: object) => Promise<Run[]>} */
  const load = (page) => get(["runs"], { ...filter, ...page });
  const { page, beyond, pager } = usePages(load, [filter], isSearch ? 3 * LIVE : LIVE);
  /** @param {string} label @param {keyof typeof filter} name @param {string[]} words */
  const choice = (label, name, words) => html`
    <${Field} label=${label} choices=${[["", "all"], ...words]} value=${filter[name]}
      onChange=${typed((word) => setFilter({ ...filter, [name]: word }))} />`;
  const tools = html`
    ${
      !pipeline &&
      choice(
        "Pipeline",
        "pipeline",
        pipelines.map(({ name }) => name),
      )
    }
    ${choice("Action", "action", ACTIONS)}${choice("State", "state", STATES)}`;
  const row = (/** @type {Run} */ run) => [
    html`<a href="#runs/${run.id}">${run.pipeline}</a> ${run.version && html`<small>v${run.version}</small>`}`,
    run.action,
    html`${stateOf(run)}${remarkOn(run)}`,
    html`<time>${when(run.created_at)}</time>`,
    who(run.started_by),
    duration(run),
    count(run.rows_written),
  ];
  // A stream may be older than a whole page of other runs.
  const older = pager.back ? [] : beyond.filter((run) => !run.ended_at);
  return html`
    <${Card} tools=${tools}>
      ${loaded(
        page,
        (runs) => html`
        <${Table} headings=${["Pipeline", "Action", "State", "Asked for", "By", "#Time", "#Rows written"]}
          rows=${[...older, ...runs].map(row)} empty=${isSearch ? "No run matches." : "No runs yet."} />
        <${Pager} ...${pager} />`,
      )}
    <//>`;
}
