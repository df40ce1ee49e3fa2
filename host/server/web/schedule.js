// A pipeline's schedule.
import { api, session } from "./api.js";
import { ask } from "./dialog.js";
import { when } from "./format.js";
import { html } from "./vendor.js";
import { Button, Card, Field, badge } from "./widgets.js";

/** @param {Schedule} schedule */
export function describeSchedule({ timing, next_at, failures, is_paused }) {
  const rule = timing.cron
    ? html`<code>${timing.cron}</code> in ${timing.time_zone ?? "UTC"}`
    : `every ${timing.freshness}`;
  let next = "It matches no later time.";
  if (next_at) {
    const isDue = Date.parse(next_at) <= Date.now();
    next = isDue ? "Due, as soon as the pipeline has no other run." : `Next at ${when(next_at)}.`;
  }
  const failed = failures ? ` Failures in a row: ${failures}.` : "";
  return html`${rule} ${is_paused && badge("paused")}<small class="remark">${is_paused ? "" : next}${failed}</small>`;
}

/** @param {PipelineStatus} status */
function edit({ name, schedule }) {
  const body = html`
    <p>Give either a cron line or a freshness.</p>
    <div class="fields">
      <${Field} label="Cron" name="cron" placeholder="30 2 * * *" initial=${schedule?.timing.cron} hint="Five fields, or six with the seconds first." />
      <${Field} label="Time zone" name="time_zone" placeholder="UTC" initial=${schedule?.timing.time_zone} hint="That of the cron line, such as Europe/Berlin." />
      <${Field} label="Freshness" name="freshness" placeholder="5min" initial=${schedule?.timing.freshness} hint="From one run's start to the next." />
    </div>`;
  function act(/** @type {Record<string, string>} */ fields) {
    const timing = Object.entries(fields).map(([key, text]) => [key, text.trim() || null]);
    return api("PUT", ["schedules", name], Object.fromEntries(timing));
  }
  return ask({ title: `Schedule of ${name}`, body, label: "Save", act });
}

/** @param {{ status: PipelineStatus }} props */
export function ScheduleCard({ status }) {
  const { name, schedule, mode } = status;
  if (mode === "streaming") {
    return html`<${Card}><p class="empty">A streaming pipeline takes no schedule. With <code>execution.runtime-mode: BATCH</code>, each run catches up and ends.</p><//>`;
  }
  const verb = schedule?.is_paused ? "Resume" : "Pause";
  const tools =
    session.mayWrite &&
    html`
    ${
      schedule &&
      html`
      <${Button} kind="quiet" act=${() => api("DELETE", ["schedules", name])}>Remove<//>
      <${Button} act=${() => api("POST", ["schedules", name, verb.toLowerCase()])}>${verb} the schedule<//>`
    }
    <${Button} act=${() => edit(status)}>${schedule ? "Edit" : "Set a schedule"}<//>`;
  return html`
    <${Card} title="Schedule" tools=${tools}>
      ${schedule ? describeSchedule(schedule) : html`<p class="empty">It runs only when it is asked to.</p>`}
    <//>`;
}
