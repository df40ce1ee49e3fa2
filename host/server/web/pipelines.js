// The list of pipelines, and the page on which one is edited, planned and started.

import { api, session } from "./api.js";
import { badge, button, card, field, fill, header, html, notice, table, when } from "./dom.js";
import { editor } from "./editor.js";
import { planView } from "./plan.js";

/** @param {string} connection */
const template = (connection) => `source:
  connection: ${connection}
  tables: shop.\\.*   # every table of the database shop

sink:
  type: parquet
  path: lake

pipeline:
  execution.runtime-mode: BATCH
`;

/** @param {any} schedule */
function describe(schedule) {
  if (!schedule) return "–";
  const { cron, time_zone, freshness } = schedule.timing;
  const failures = schedule.failures ? `, ${schedule.failures} failed in a row` : "";
  return `${cron ? `${cron} ${time_zone ?? "UTC"}` : `every ${freshness}`}, next at ${when(schedule.next_at)}${failures}`;
}

/** @param {any[]} all @param {string} name */
const ofPipeline = (all, name) => all.find((item) => item.pipeline === name);

export async function pipelinesPage() {
  const [pipelines, schedules, runs] = await Promise.all(
    ["pipelines", "schedules", "runs"].map((kind) => api("GET", [kind])),
  );
  const rows = pipelines.map((/** @type {any} */ { name, mode, saved_at }) => {
    const run = ofPipeline(runs, name);
    const last = run ? html("a", { href: `#runs/${run.id}` }, badge(run.state)) : "–";
    return [
      html("a", { href: `#pipelines/${name}` }, name),
      mode,
      describe(ofPipeline(schedules, name)),
      last,
      when(saved_at),
    ];
  });
  const add =
    session.mayWrite && html("a", { href: "#pipelines/", class: "button primary" }, "New pipeline");
  return html(
    "div",
    {},
    header("Pipelines", add),
    card(
      null,
      table(["Name", "Mode", "Schedule", "Recent run", "Saved"], rows, "No pipelines yet."),
    ),
  );
}

/** @param {string} saved The empty name is that of a new one. */
export async function pipelinePage(saved) {
  const source = (await api("GET", ["connections"])).find(
    (/** @type {any} */ connection) => connection.type === "mysql",
  );
  let savedText = saved ? (await api("GET", ["pipelines", saved])).text : undefined;
  const { element, area, draw } = editor(
    savedText ?? template(source?.name ?? "NAME"),
    !session.mayWrite,
  );
  const name = html("input", {
    "aria-label": "Name",
    placeholder: "Name of the pipeline",
    class: "title",
  });
  const [outlet, plan, status] = [html("div"), html("div"), html("small")];

  /** @param {string} method @param {string[]} action */
  async function send(method, ...action) {
    const text = area.value;
    try {
      const answer = await api(method, ["pipelines", saved || name.value || "draft", ...action], {
        text,
      });
      draw();
      return answer;
    } catch (problem) {
      if (text === area.value) draw(problem);
      throw problem;
    }
  }

  let timer = 0;
  area.addEventListener("input", () => {
    const text = area.value;
    const report = (/** @type {HTMLElement | null} */ content) =>
      text === area.value && fill(outlet, content);
    fill(status, "not saved");
    clearTimeout(timer);
    timer = setTimeout(
      () =>
        send("POST", "check").then(
          () => report(null),
          (problem) => report(notice(problem)),
        ),
      500,
    );
  });

  async function save() {
    clearTimeout(timer);
    if (!saved && !name.value) throw { message: "the pipeline needs a name" };
    if (
      !saved &&
      (await api("GET", ["pipelines"])).some(
        (/** @type {any} */ saved) => saved.name === name.value,
      )
    ) {
      throw { message: `there is a pipeline \`${name.value}\` already` };
    }
    ({ name: saved, text: savedText } = await send("PUT"));
    name.readOnly = true;
    history.replaceState(null, "", `#pipelines/${saved}`);
    fill(status, "saved");
  }

  async function showPlan() {
    clearTimeout(timer);
    fill(plan);
    const planned = await send("POST", "plan");
    fill(plan, planView(planned, send("POST", "preview")));
    plan.scrollIntoView({ behavior: "smooth", block: "nearest" });
  }

  /** @param {string} action */
  async function start(action) {
    if (area.value !== savedText) await save();
    location.hash = `runs/${(await api("POST", ["runs"], { pipeline: saved, action })).id}`;
  }

  async function remove() {
    if (!saved || !confirm(`Delete ${saved}? Its targets stay.`)) return;
    await api("DELETE", ["pipelines", saved]);
    location.hash = "pipelines";
  }

  const actions = [
    button("Delete", outlet, remove, "quiet"),
    button("Save", outlet, save),
    button("Plan", outlet, showPlan),
    button("Verify", outlet, () => start("verify")),
    button("Backfill", outlet, () => start("backfill")),
    button("Run", outlet, () => start("run"), "primary"),
  ];
  const top = header([saved || name, status], ...(session.mayWrite ? actions : []));
  return html("div", {}, top, element, outlet, plan, await scheduleCard(() => saved));
}

/** @param {() => string} name */
async function scheduleCard(name) {
  const schedule = ofPipeline(await api("GET", ["schedules"]), name());
  const [outlet, current] = [html("div"), html("p", { class: "note" })];
  const show = (/** @type {any} */ stored) =>
    fill(current, stored ? describe(stored) : "None. Give either a cron line or a freshness.");
  const examples = { cron: "30 2 * * *", time_zone: "UTC", freshness: "5min" };
  const inputs = Object.entries(examples).map(([key, placeholder]) =>
    html("input", { name: key, placeholder, value: schedule?.timing[key] ?? "" }),
  );

  /** @param {string} method @param {object} [timing] */
  async function send(method, timing) {
    if (!name()) throw { message: "save the pipeline first" };
    show(await api(method, ["schedules", name()], timing));
  }

  show(schedule);
  const form = html(
    "div",
    { class: "fields" },
    ["Cron", "Time zone", "Freshness"].map((label, index) => field(label, inputs[index])),
    html(
      "div",
      { class: "actions" },
      button("Set", outlet, () =>
        send("PUT", Object.fromEntries(inputs.map((field) => [field.name, field.value || null]))),
      ),
      button("Remove", outlet, () => send("DELETE"), "quiet"),
    ),
  );
  return card("Schedule", current, session.mayWrite && form, outlet);
}
