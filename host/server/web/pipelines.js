// The list of pipelines.
import { overview, session } from "./api.js";
import { span, when } from "./format.js";
import { LIVE, loaded, useLoad } from "./loading.js";
import { stateOf } from "./run_actions.js";
import { remarkOn } from "./runs.js";
import { describeSchedule } from "./schedule.js";
import { html } from "./vendor.js";
import { Card, Header, Table } from "./widgets.js";

/** @param {PipelineStatus} status */
function row({ name, mode, version, schedule, run, lag_seconds, pending_changes }) {
  const pending =
    pending_changes.length > 0 &&
    html`<small class="remark warning">Saved, but not running: ${pending_changes.join(", ")}</small>`;
  return [
    html`<a href="#pipelines/${name}">${name}</a> <small>v${version}</small>${pending}`,
    mode,
    run
      ? html`<a href="#runs/${run.id}">${stateOf(run)}</a>${remarkOn(run)}`
      : html`<small>no run</small>`,
    run && html`<time>${when(run.ended_at ?? run.created_at)}</time>`,
    schedule && describeSchedule(schedule),
    run?.state === "running" && !run.waiting && lag_seconds !== null && span(lag_seconds),
  ];
}

export function PipelinesPage() {
  return html`
    <${Header} title="Pipelines">
      ${session.mayWrite && html`<a href="#pipelines/" class="button primary">New pipeline</a>`}
    <//>
    <${Card}>
      ${loaded(
        useLoad(overview, [], LIVE),
        (pipelines) => html`
        <${Table} headings=${["Name", "Mode", "Last run", "Since", "Schedule", "#Lag"]} rows=${pipelines.map(row)}
          empty="No pipelines yet. Save a connection to your database first, and then write one." />`,
      )}
    <//>`;
}
