// One run, as it goes.

import { api, request, session } from "./api.js";
import { chart } from "./chart.js";
import {
  badge,
  button,
  card,
  count,
  fill,
  header,
  html,
  notice,
  repeat,
  span,
  table,
  when,
} from "./dom.js";
import { duration } from "./runs.js";

const MOST_TABLES = 200;
const compact = new Intl.NumberFormat("en", { notation: "compact" }).format;

/** @param {string} id */
export async function runPage(id) {
  const [title, outlet, overview, rejected, log] = [
    html("span"),
    html("div"),
    html("div"),
    html("div"),
    html("div", { class: "log" }),
  ];
  const cancel = button("Cancel", outlet, () => api("POST", ["runs", id, "cancel"]));
  const page = html(
    "div",
    {},
    header(title, session.mayWrite && cancel),
    outlet,
    overview,
    rejected,
    card("Log", log),
  );
  let [heard, shownRejected] = [0, 0];

  await repeat(page, outlet, async () => {
    const run = await api("GET", ["runs", id]);
    fill(
      title,
      html("a", { href: `#pipelines/${run.pipeline}` }, run.pipeline),
      badge(run.state),
      html("small", {}, `${run.action} · ${when(run.created_at)} · ${run.id}`),
    );
    fill(
      overview,
      run.error && notice(run.error),
      figures(run),
      verdict(run.result),
      charts(run.samples),
      tables(run),
    );
    cancel.hidden = run.ended_at !== null;

    const isAtEnd = log.scrollTop + log.clientHeight >= log.scrollHeight - 8;
    for (const { number, time, level, message } of await request(
      "GET",
      `tenants/${session.tenant}/runs/${run.id}/logs?after=${heard}`,
    )) {
      log.append(
        html(
          "div",
          { class: level },
          html("time", {}, when(time).slice(11)),
          html("span", {}, message),
        ),
      );
      heard = number;
    }
    while (log.children.length > 1000) log.firstChild?.remove();
    if (isAtEnd) log.scrollTop = log.scrollHeight;

    if (session.mayWrite && shownRejected < Math.min(run.activity.rows_rejected, 100)) {
      shownRejected = run.activity.rows_rejected;
      const rows = (await api("GET", ["runs", id, "rejected"])).map((/** @type {any} */ row) => [
        `${row.database}.${row.table}`,
        row.reason,
        html("code", {}, JSON.stringify(row.values).slice(0, 500)),
      ]);
      fill(
        rejected,
        card("Rejected rows", table(["Table", "Reason", "Row"], rows, "A retry has settled them.")),
      );
    }
    return run.ended_at === null;
  });
  return page;
}

/** @param {any} run */
function figures(run) {
  const { rows_read, rows_written, rows_rejected, position } = run.activity;
  const all = {
    "Rows read": count(rows_read),
    "Rows written": count(rows_written),
    Rejected: count(rows_rejected),
    Time: duration(run),
    Position: position ?? "–",
  };
  return html(
    "dl",
    {},
    Object.entries(all).map(([label, value]) =>
      html("div", { class: "card" }, html("dt", {}, label), html("dd", {}, value)),
    ),
  );
}

/** @param {any} result */
function verdict(result) {
  if (result?.differing === undefined) return null;
  const rows = result.tables
    .slice(0, MOST_TABLES)
    .map((/** @type {any} */ verdict) => [
      verdict.table,
      verdict.sink,
      ...[verdict.missing, verdict.extra, verdict.differing].map(count),
    ]);
  return card(
    "Compared with the source",
    table(["Target", "Sink", "#Missing", "#Extra", "#Differing"], rows, "No tables."),
  );
}

/** @param {any[]} samples */
function charts(samples) {
  /** @type {[number, number][][]} */
  const [rates, lags] = [[], []];
  let before = samples[0];
  for (const sample of samples) {
    const time = Date.parse(sample.time);
    const seconds = (time - Date.parse(before.time)) / 1000;
    if (sample.lag_seconds !== null) lags.push([time, sample.lag_seconds]);
    if (seconds < 0.5 && (rates.length > 0 || sample !== samples.at(-1) || seconds === 0)) continue;
    // The count starts again with a new process.
    rates.push([time, Math.max(0, sample.rows_read - before.rows_read) / seconds]);
    before = sample;
  }
  return html(
    "div",
    { class: "pair" },
    card("Rows a second", chart(rates, compact, "Nothing measured yet.")),
    card("Lag", chart(lags, span, "Measured while the job reads the binlog.")),
  );
}

/** @param {any} run */
function tables({ activity, state }) {
  const bar = (/** @type {any} */ { rows_read, rows_expected }) =>
    rows_expected === null
      ? "follows the binlog"
      : html("progress", { value: state === "finished" ? 1 : rows_read / (rows_expected || 1) });
  const busiest = (/** @type {any[]} */ all, /** @type {string} */ key) =>
    all.length > MOST_TABLES ? all.toSorted((a, b) => b[key] - a[key]).slice(0, MOST_TABLES) : all;
  const sources = busiest(activity.sources, "rows_read").map((counters) => [
    counters.table,
    bar(counters),
    count(counters.rows_read),
  ]);
  const targets = busiest(activity.targets, "rows_written").map((counters) => [
    counters.table,
    counters.sink,
    count(counters.rows_written),
  ]);
  return html(
    "div",
    { class: "pair" },
    card("Source tables", table(["Table", "Progress", "#Read"], sources, "Not planned yet.")),
    card("Target tables", table(["Table", "Sink", "#Written"], targets, "Not planned yet.")),
  );
}
