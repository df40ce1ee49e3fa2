// The list of runs.

import { api } from "./api.js";
import { badge, card, count, fill, header, html, repeat, span, table, when } from "./dom.js";

/** @param {any} run */
export function duration({ started_at, ended_at }) {
  return started_at
    ? span(
        Math.max(0, (ended_at ? Date.parse(ended_at) : Date.now()) - Date.parse(started_at)) / 1000,
      )
    : "–";
}

export async function runsPage() {
  const [outlet, list] = [html("div"), html("div")];
  const page = html("div", {}, header("Runs"), outlet, card(null, list));
  await repeat(page, outlet, async () => {
    const rows = (await api("GET", ["runs"])).map((/** @type {any} */ run) => [
      html("a", { href: `#runs/${run.id}` }, run.pipeline),
      run.action,
      badge(run.state),
      when(run.created_at),
      run.started_by,
      duration(run),
      count(run.rows_written),
    ]);
    fill(
      list,
      table(
        ["Pipeline", "Action", "State", "Asked for", "By", "#Time", "#Rows written"],
        rows,
        "No runs yet.",
      ),
    );
    return true;
  });
  return page;
}
