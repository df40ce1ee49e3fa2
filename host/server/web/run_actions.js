// What can be done with a pipeline's runs, and the buttons for what an error advises.
import { api, session } from "./api.js";
import { ask } from "./dialog.js";
import { listOf } from "./format.js";
import { html } from "./vendor.js";
import { Banner, Button, Check, Field, Notice, badge } from "./widgets.js";

/** @typedef {(request: object) => Promise<unknown>} Start */

/** A run's state, with what it is doing about it. @param {Run} run */
export const stateOf = (run) =>
  badge(run.is_stopping ? "stopping" : run.waiting && !run.ended_at ? "waiting" : run.state);

/** Starts a run, and opens its page. @param {string} pipeline @returns {Start} */
export const starter = (pipeline) => async (request) => {
  location.hash = `runs/${(await api("POST", ["runs"], { pipeline, ...request })).id}`;
};

const HIDDEN_VALUES = [
  ["", "stop, and ask"],
  ["purge", "purge: remove them, with their history"],
  ["keep", "keep: leave them readable"],
];

/** The choices for rules that have changed. @param {Record<string, Json>} preset */
const changeFields = (preset) => html`
  <${Field} label="Old values that a changed rule hides" name="hidden_values" choices=${HIDDEN_VALUES} initial=${preset.hidden_values}
    hint=${"`--hidden-values`: files, topics and archives would keep them readable."} />
  <${Check} label="Do not backfill tables whose rules have changed (--accept-changes)" name="accept_changes" defaultChecked=${preset.accept_changes} />`;

/** @param {Record<string, string>} fields */
const changeChoices = ({ accept_changes, hidden_values }) => ({
  accept_changes: !!accept_changes,
  hidden_values: hidden_values || null,
});

/** The flags of `millrace run`. @param {Start} start @param {Record<string, Json>} [preset] */
export function runWithOptions(start, preset = {}) {
  const body = html`
    <div class="fields">
      <${Field} label="From" name="from" initial=${preset.from} hint=${"`--from`: a position in the log, a GTID set or a time."} />
      <${Field} label="To" name="to" initial=${preset.to} hint=${"`--to`: where the run ends."} />
    </div>
    <${Field} label="Start these tables over" name="resnapshot" rows="2" initial=${preset.resnapshot}
      hint=${"`--resnapshot`: one `database.table` on each line, or `all`, which needs nothing of the old log."} />
    ${changeFields(preset)}
    <${Check} label="Forget the job's progress, and copy every table again (--restart)" name="restart" defaultChecked=${preset.restart} />
    <${Check} label="Allow a From that skips changes, or a To that lies in the past (--force)" name="force" defaultChecked=${preset.force} />`;
  const act = (/** @type {Record<string, string>} */ fields) =>
    start({
      from: fields.from.trim() || null,
      to: fields.to.trim() || null,
      resnapshot: listOf(fields.resnapshot),
      restart: !!fields.restart,
      force: !!fields.force,
      ...changeChoices(fields),
    });
  return ask({ title: "Run with options", body, label: "Run", act });
}

/** @param {Start} start */
export const backfill = (start) =>
  ask({
    title: "Backfill",
    body: html`
      <p>Tables are copied again into their targets, while changes go on arriving.</p>
      <${Field} label="Source tables" name="tables" rows="3" hint=${"One `database.table` on each line. Without any, all are copied."} />`,
    label: "Backfill",
    act: ({ tables }) => start({ action: "backfill", tables: listOf(tables) }),
  });

/** @param {Start} start */
export const repair = (start) =>
  ask({
    title: "Repair the targets?",
    body: html`<p>Rows that differ or are missing are written anew, and rows that the source lacks are deleted.</p>`,
    label: "Repair",
    act: () => start({ action: "repair" }),
  });

/** @param {Start} start */
export const dropSlot = (start) =>
  ask({
    title: "Drop the replication slot?",
    body: html`<p>A PostgreSQL source then keeps no more log for this job. A later run has to copy every table again.</p>`,
    label: "Drop",
    isDangerous: true,
    act: () => start({ action: "drop-slot" }),
  });

/** The buttons of a run that has not ended. @param {{ run: Run, mode?: string }} props */
export function RunControls({ run, mode }) {
  if (!session.mayWrite || run.ended_at || run.is_stopping) return null;
  const tell = (/** @type {string} */ verb) => () => api("POST", ["runs", run.id, verb]);
  const cancel = () =>
    ask({
      title: `Cancel this ${run.action} of ${run.pipeline}?`,
      body: html`<p>${readsLog ? "It commits and ends. A new run goes on from there." : "It ends before it is done."}</p>`,
      label: "Cancel the run",
      isDangerous: true,
      act: tell("cancel"),
    });
  const readsLog = run.action === "run" && mode !== "snapshot";
  return html`
    ${
      run.state === "paused"
        ? html`<${Button} kind="primary" act=${tell("resume")}>Resume<//>`
        : readsLog && html`<${Button} act=${tell("pause")}>Pause<//>`
    }
    <${Button} act=${cancel}>Cancel…<//>`;
}

/** Says what a streaming run lacks of what has been saved. @param {{ status?: PipelineStatus }} props */
export function PendingChanges({ status }) {
  if (!status?.run || status.pending_changes.length === 0) return null;
  const { run, pending_changes } = status;
  const reload = () =>
    ask({
      title: "Reload the run",
      body: html`
        <p>What has been saved is tried first, while the run goes on. Then the run commits, switches, and backfills the tables whose rules have changed.</p>
        ${changeFields({})}`,
      label: "Reload",
      act: (fields) => api("POST", ["runs", run.id, "reload"], changeChoices(fields)),
    });
  const running = run.version ? `version ${run.version}` : "an earlier version";
  const text = html`<strong>Saved, but not running: ${pending_changes.join(", ")}.</strong> The run goes on with ${running} as it started, until it is reloaded.`;
  return html`
    <${Banner} tone="warn" text=${text}>
      ${session.mayWrite && html`<${Button} kind="primary" act=${reload}>Reload…<//>`}
    <//>`;
}

/** An error with a button for each flag or command that it advises.
 * @param {{ problem: Problem, flags?: string[], start: Start }} props `flags` are those of the run that has failed. */
export function Advice({ problem, flags = [], start }) {
  const bounds = flags.map((flag) => /^--(from|to)=(.*)/.exec(flag)?.slice(1));
  const range = Object.fromEntries(bounds.filter((bound) => bound !== undefined));
  const quoted = new Set(`${problem.message} ${problem.help}`.match(/`[^`]+`/g));
  const buttons = [...quoted].map((quote) => {
    const [label, act] =
      remedy(quote.slice(1, -1).replace(/^millrace (run )?/, ""), start, range) ?? [];
    return session.mayWrite && act && html`<${Button} act=${act}>${label}<//>`;
  });
  return html`<${Notice} problem=${problem}>${buttons}<//>`;
}

/** @param {string} advice @param {Start} start @param {Record<string, string>} range
 * @returns {[string, () => unknown] | undefined} */
function remedy(advice, start, range) {
  const [, flag, value] = /^--([a-z-]+)(?:[ =](.+))?$/.exec(advice) ?? [];
  const option = flag?.replace("-", "_");
  if (["restart", "force", "accept_changes"].includes(option)) {
    return [`Run with ${advice}…`, () => runWithOptions(start, { ...range, [option]: true })];
  }
  if (["from", "to", "resnapshot", "hidden_values"].includes(option)) {
    return [
      `Run with ${advice}…`,
      () => runWithOptions(start, { ...range, [option]: value ?? range[option] }),
    ];
  }
  if (/^(verify .*)?--repair/.test(advice)) return ["Repair…", () => repair(start)];
  if (/^backfill\b/.test(advice)) return ["Backfill…", () => backfill(start)];
  if (advice === "drop-slot") return ["Drop the slot…", () => dropSlot(start)];
  if (["run", "verify", "retry"].includes(advice)) {
    return [advice[0].toUpperCase() + advice.slice(1), () => start({ action: advice })];
  }
}
