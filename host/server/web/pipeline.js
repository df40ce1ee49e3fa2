// One pipeline: its state, what can be done with it, and its tabs.
import { api, get, overview, request, session } from "./api.js";
import { ask } from "./dialog.js";
import { useDraft } from "./draft.js";
import { when, who } from "./format.js";
import { LIVE, loaded, useLoad } from "./loading.js";
import { mayLeave, releaseUnsaved } from "./navigation.js";
import { RejectedRows } from "./rejected.js";
import {
  Advice,
  PendingChanges,
  RunControls,
  backfill,
  dropSlot,
  repair,
  runWithOptions,
  starter,
  stateOf,
} from "./run_actions.js";
import { RunList } from "./runs.js";
import { ScheduleCard } from "./schedule.js";
import { html, useState } from "./vendor.js";
import { Versions } from "./versions.js";
import { Banner, Button, Header, prose, typed } from "./widgets.js";
import { Workbench } from "./workbench.js";

/** @typedef {import("./completion.js").Vocabulary} Vocabulary */

const TABS = {
  text: "Text",
  runs: "Runs",
  rejected: "Rejected rows",
  versions: "Versions",
  schedule: "Schedule",
};

/** @param {Connection} [source] */
const template = (source) => `source:
  connection: ${source?.name ?? "NAME"}
  tables: ${source?.type === "postgres" ? "shop.public.\\.*" : "shop.\\.*"}   # every table of the database shop

sink:
  type: parquet
  path: lake

pipeline:
  execution.runtime-mode: BATCH
`;

/** @param {{ subject: string, tab?: string }} props The empty subject is a new pipeline. */
export function PipelinePage({ subject: name, tab = "text" }) {
  const statuses = useLoad(overview, [], LIVE);
  const status = statuses.data?.find((status) => status.name === name);
  const [seen, setSeen] = useState(/** @type {Json} */ (undefined));
  // The editor stays up while a newer version is read, and after its pipeline has been deleted.
  const { problem } = useLoad(async () => {
    const [schema, connections, components] = await Promise.all([
      request("GET", "pipeline-schema"),
      get(["connections"]),
      get(["components"]),
    ]);
    const source = connections.find((/** @type {Connection} */ { type }) =>
      ["mysql", "postgres"].includes(type),
    );
    const saved = name ? await get(["pipelines", name]) : { text: template(source), version: 0 };
    setSeen({ saved, vocabulary: { schema, connections, components } });
  }, [status?.version]);
  return html`
    ${loaded({ data: null, problem: problem ?? statuses.problem }, () => null)}
    ${seen && statuses.data && html`<${Opened} name=${name} tab=${tab} status=${status} ...${seen} />`}`;
}

/** @param {{ name: string, tab: string, status?: PipelineStatus, saved: Pipeline, vocabulary: Vocabulary }} props */
function Opened({ name, tab, status, saved, vocabulary }) {
  const [newName, setNewName] = useState("");
  const draft = useDraft(name, saved);
  const savedAs = name || newName.trim();
  async function save() {
    if (!savedAs) throw { message: "the pipeline needs a name" };
    return draft.save(savedAs);
  }
  /** A run takes the saved text, so an edit is saved first. @type {import("./run_actions.js").Start} */
  async function start(request) {
    if (!name || draft.isUnsaved) {
      const body = html`<p>A run uses the saved text, and yours is not saved.</p>`;
      const isAgreed =
        !name || (await ask({ title: "Save first?", body, label: "Save and go on" }));
      if (!isAgreed || !(await save())) return;
    }
    await starter(savedAs)(request);
  }
  async function remove() {
    /** @type {string[]} */
    const consequences = await get(["pipelines", name, "deletion"]);
    const body = html`<ul>${consequences.map((sentence) => html`<li>${prose(sentence)}</li>`)}</ul>`;
    async function act() {
      await api("DELETE", ["pipelines", name]);
      draft.discard();
      releaseUnsaved();
      location.hash = "pipelines";
    }
    await ask({ title: `Delete ${name}?`, body, label: "Delete", isDangerous: true, act });
  }
  async function restore(/** @type {string} */ text) {
    if (!(await mayLeave())) return;
    draft.change(text);
    location.hash = `pipelines/${name}`;
  }
  const saveAndStay = async () => (await save()) && (location.hash = `pipelines/${savedAs}`);

  const run = status?.run;
  const present = run && !run.ended_at ? run : null;
  const readsLog = status?.mode !== "snapshot";
  const title = name
    ? html`${name}${run && html`<a href="#runs/${run.id}">${stateOf(run)}</a>`}`
    : html`<input class="title" aria-label="Name" placeholder="Name of the pipeline" value=${newName} onInput=${typed(setNewName)} />`;
  const note =
    status &&
    [
      status.mode,
      `version ${status.version}, saved${status.saved_by ? ` by ${who(status.saved_by)}` : ""} at ${when(status.saved_at)}`,
      present?.version && `the run has version ${present.version}`,
    ]
      .filter(Boolean)
      .join(" · ");
  const link = (/** @type {string[]} */ [key, label]) =>
    (key !== "rejected" || session.mayWrite) &&
    html`<a href="#pipelines/${name}/${key}" aria-current=${key === tab ? "page" : undefined}>${label}</a>`;
  const closeMenu = (/** @type {{ currentTarget: Element }} */ event) =>
    event.currentTarget.closest("details")?.removeAttribute("open");
  return html`
    <${Header} title=${title} note=${note}>
      ${
        session.mayWrite &&
        status &&
        html`
        <details class="more">
          <summary class="button">More</summary>
          <div class="card" onClick=${closeMenu}>
            ${!present && html`<${Button} act=${() => runWithOptions(start)}>Run with options…<//>`}
            ${readsLog && html`<${Button} act=${() => backfill(start)}>Backfill…<//>`}
            <${Button} act=${() => repair(start)}>Repair…<//>
            <${Button} act=${() => start({ action: "retry" })}>Retry rejected rows<//>
            ${readsLog && !present && html`<${Button} act=${() => dropSlot(start)}>Drop the slot…<//>`}
            <${Button} act=${remove}>Delete…<//>
          </div>
        </details>
        <${Button} act=${() => start({ action: "verify" })}>Verify<//>`
      }
      ${
        present
          ? html`<${RunControls} run=${present} mode=${status?.mode} />`
          : session.mayWrite &&
            html`<${Button} kind="primary" act=${() => start({})}>${name ? "Run" : "Save and run"}<//>`
      }
    <//>
    ${present?.waiting && html`<${Banner} tone="warn" text=${`The run is ${present.waiting}.`} />`}
    ${run?.error && html`<${Advice} problem=${{ ...run.error, line: null, message: `The last run has failed: ${run.error.message}` }} flags=${run.flags} start=${start} />`}
    <${PendingChanges} status=${status} />
    ${status && html`<div class="tabs">${Object.entries(TABS).map(link)}</div>`}
    <div hidden=${!!status && tab !== "text"}>
      <${Workbench} name=${savedAs} draft=${draft} isNew=${!name} vocabulary=${vocabulary} save=${saveAndStay} start=${start} />
    </div>
    ${status && tab === "runs" && html`<${RunList} pipeline=${name} />`}
    ${status && tab === "rejected" && html`<${RejectedRows} pipeline=${name} />`}
    ${status && tab === "versions" && html`<${Versions} status=${status} restore=${restore} />`}
    ${status && tab === "schedule" && html`<${ScheduleCard} status=${status} />`}`;
}
