// One run, as it goes.
import { get, overview, session } from "./api.js";
import { Chart } from "./chart.js";
import { count, duration, size, span, when, who } from "./format.js";
import { LIVE, loaded, useLoad } from "./loading.js";
import { RejectedRows } from "./rejected.js";
import { Advice, PendingChanges, RunControls, starter, stateOf } from "./run_actions.js";
import { html, useLayoutEffect, useRef, useState } from "./vendor.js";
import { Verdict } from "./verdict.js";
import { Banner, Button, Card, Figures, Header, Table, prose } from "./widgets.js";

const [MOST_TABLES, MOST_LINES] = [200, 1000];
const compact = new Intl.NumberFormat("en", { notation: "compact" }).format;

/** @typedef {Run & { activity: Json, samples: Json[], result: Json }} RunStatus */
/** @typedef {{ number: number, time: string, level: string, message: string }} LogLine */

/** @param {{ subject: string }} props */
export function RunPage({ subject: id }) {
  const [hasEnded, setEnded] = useState(false);
  const lines = useRef(/** @type {LogLine[]} */ ([]));
  async function load() {
    /** @type {[RunStatus, PipelineStatus[]]} */
    const [run, pipelines] = await Promise.all([get(["runs", id]), overview()]);
    const known = lines.current;
    const more = await get(["runs", id, "logs"], { after: known.at(-1)?.number });
    lines.current = [...known, ...more].slice(-MOST_LINES);
    setEnded(run.ended_at !== null);
    return { run, status: pipelines.find(({ name }) => name === run.pipeline) };
  }
  return loaded(useLoad(load, [id], hasEnded ? 0 : LIVE), ({ run, status }) => {
    const [start, isCompared] = [starter(run.pipeline), run.result?.differing !== undefined];
    const name = status
      ? html`<a href="#pipelines/${run.pipeline}">${run.pipeline}</a>`
      : run.pipeline;
    const facts = [
      [run.action, ...run.flags].join(" "),
      run.version && `version ${run.version}`,
      `by ${who(run.started_by)}`,
      when(run.created_at),
    ];
    return html`
      <${Header} title=${html`${name}${stateOf(run)}`} note=${facts.filter(Boolean).join(" · ")}>
        ${session.mayWrite && status && run.action === "run" && html`<${Button} act=${() => start({ action: "verify" })}>Verify<//>`}
        <${RunControls} run=${run} mode=${status?.mode} />
      <//>
      ${run.waiting && html`<${Banner} tone="warn" text=${`The run is ${run.waiting}.`} />`}
      ${status?.run?.id === id && html`<${PendingChanges} status=${status} />`}
      ${
        isCompared
          ? html`<${Verdict} run=${run} report=${run.result} start=${start} />`
          : html`
            ${run.error && html`<${Advice} problem=${run.error} flags=${run.flags} start=${start} />`}
            ${outcome(run)}
            <${Progress} run=${run} />`
      }
      ${
        session.mayWrite &&
        status &&
        run.activity.rows_rejected > 0 &&
        html`
        <${RejectedRows} pipeline=${run.pipeline} run=${id} rejected=${run.activity.rows_rejected} />`
      }
      <${Log} lines=${lines.current} />`;
  });
}

/** What a backfill, or the drop of a slot, has done. @param {RunStatus} run */
function outcome({ result }) {
  if (result?.dropped) {
    const text = result.dropped.length
      ? `Dropped ${result.dropped.join(" and ")}.`
      : "The source keeps nothing for this job.";
    return html`<${Banner} tone="good" text=${text} />`;
  }
  if (!result?.is_done) return null;
  const done = result.tables.length
    ? `Backfilled ${result.tables.join(", ")}.`
    : "There was no table to backfill.";
  const left = result.rejected.length
    ? ` These have rejected rows: ${result.rejected.join(", ")}.`
    : "";
  return html`<${Banner} tone=${left ? "warn" : "good"} text=${done + left} />`;
}

/** @param {{ run: RunStatus }} props */
function Progress({ run }) {
  const { activity } = run;
  // Another action mostly asks the running job, whose page has the counts.
  if (run.action !== "run" && activity.rows_read === 0) return null;
  const isRunning = run.state === "running";
  /** @param {number | null} value @param {(value: number) => string} format */
  const current = (value, format) => isRunning && value !== null && format(value);
  const figures = {
    "Rows read": count(activity.rows_read),
    "Rows written": count(activity.rows_written),
    Rejected: count(activity.rows_rejected),
    Lag: !run.waiting && current(activity.lag_seconds, span),
    Time: duration(run),
    Restarts: activity.restarts > 0 && count(activity.restarts),
    "Log kept for": current(activity.log_remaining_seconds, span),
    "Log held back": current(activity.retained_bytes, size),
    Position: activity.position && html`<code>${activity.position}</code>`,
  };
  const stage = (/** @type {Json} */ { rows_read, rows_expected }) => {
    if (run.state === "finished") return "done";
    if (!isRunning) return run.state === "queued" ? "–" : "stopped";
    if (rows_expected !== null) return html`<progress value=${rows_read / (rows_expected || 1)} />`;
    return run.waiting ? "waiting" : activity.position ? "follows the log" : "–";
  };
  const sources = busiest(activity.sources, "rows_read").map((source) => [
    source.table,
    stage(source),
    count(source.rows_read),
  ]);
  const targets = busiest(activity.targets, "rows_written").map((target) => [
    target.table,
    target.sink,
    count(target.rows_written),
  ]);
  const sinks = activity.sinks.map(
    (/** @type {Json} */ { name, commits, commit_seconds, lag_seconds }) => [
      name,
      current(lag_seconds, span) || "–",
      count(commits),
      commits ? span(commit_seconds / commits) : "–",
    ],
  );
  /** @param {string} title @param {unknown[]} all */
  const titled = (title, all) =>
    all.length > MOST_TABLES
      ? `${title}: the busiest ${MOST_TABLES} of ${count(all.length)}`
      : title;
  const [rates, lags] = series(run.samples);
  return html`
    <${Figures} figures=${figures} />
    ${
      rates.length > 0 &&
      html`
      <div class="pair">
        <${Card} title="Rows a second"><${Chart} points=${rates} format=${compact} /><//>
        ${lags.length > 0 && html`<${Card} title="Lag"><${Chart} points=${lags} format=${span} /><//>`}
      </div>`
    }
    ${
      sources.length > 0 &&
      html`
      <div class="pair">
        <${Card} title=${titled("Source tables", activity.sources)}><${Table} headings=${["Table", "Progress", "#Read"]} rows=${sources} /><//>
        <${Card} title=${titled("Target tables", activity.targets)}><${Table} headings=${["Table", "Sink", "#Written"]} rows=${targets} /><//>
      </div>`
    }
    ${
      activity.position &&
      sinks.length > 0 &&
      html`
      <${Card} title="Sinks"><${Table} headings=${["Sink", "#Lag", "#Commits", "#Time of a commit"]} rows=${sinks} /><//>`
    }`;
}

/** @param {Json[]} tables @param {string} counter */
const busiest = (tables, counter) =>
  tables.length > MOST_TABLES
    ? tables.toSorted((a, b) => b[counter] - a[counter]).slice(0, MOST_TABLES)
    : tables;

/** The rows a second, and the lag, over time. @param {Json[]} samples */
function series(samples) {
  /** @type {[number, number][][]} */
  const [rates, lags] = [[], []];
  let before = samples[0];
  for (const sample of samples) {
    const time = Date.parse(sample.time);
    const seconds = (time - Date.parse(before.time)) / 1000;
    if (sample.lag_seconds !== null) lags.push([time, sample.lag_seconds]);
    if (seconds < 0.5) continue;
    // A copy that starts again counts from its beginning.
    rates.push([time, Math.max(0, sample.rows_read - before.rows_read) / seconds]);
    before = sample;
  }
  return [rates, lags];
}

/** It follows new lines unless the user has scrolled up. @param {{ lines: LogLine[] }} props */
function Log({ lines }) {
  const box = useRef(/** @type {HTMLElement | null} */ (null));
  const log = box.current;
  const isAtEnd = !log || log.scrollTop + log.clientHeight >= log.scrollHeight - 8;
  useLayoutEffect(() => {
    if (isAtEnd) box.current?.scrollTo(0, box.current.scrollHeight);
  }, [lines.at(-1)?.number]);
  const line = (/** @type {LogLine} */ { number, time, level, message }) =>
    html`<div key=${number} class=${level}><time>${when(time)}</time><span>${prose(message)}</span></div>`;
  const title = lines[0]?.number > 1 ? `Log: the last ${count(lines.length)} lines` : "Log";
  return (
    lines.length > 0 &&
    html`<${Card} title=${title}><div class="log" ref=${box}>${lines.map(line)}</div><//>`
  );
}
