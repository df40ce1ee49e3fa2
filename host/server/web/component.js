// One component: its versions, its config, who uses it, and a trial on a sample.
import { api, get, overview, session } from "./api.js";
import { usesOf } from "./components.js";
import { ask } from "./dialog.js";
import { count, listOf, pairsOf, size, when } from "./format.js";
import { loaded, useLoad } from "./loading.js";
import { html, useRef, useState } from "./vendor.js";
import {
  Banner,
  Button,
  Card,
  Field,
  Grid,
  Header,
  Notice,
  Table,
  badge,
  fieldsOf,
  typed,
} from "./widgets.js";

const MOST_ROWS = 200;

/** @param {{ subject: string }} props */
export function ComponentPage({ subject: name }) {
  const loading = useLoad(() => Promise.all([get(["components", name]), overview()]));
  const [chosen, setChosen] = useState("");
  async function remove() {
    const body = html`<p>All its versions are discarded. One that a pipeline uses cannot be deleted.</p>`;
    const act = () =>
      api("DELETE", ["components", name]).then(() => (location.hash = "components"));
    await ask({ title: `Delete ${name}?`, body, label: "Delete", isDangerous: true, act });
  }
  /** @param {[Component, PipelineStatus[]]} answers */
  function show([component, pipelines]) {
    const versions = component.versions.toReversed();
    const version = versions.find(({ reference }) => reference === chosen) ?? versions[0];
    const uploads = versions.map((version, age) => [
      html`<code>${version.reference}</code> ${age === 0 && badge("latest")}`,
      size(version.size),
      when(version.uploaded_at),
    ]);
    const uses = usesOf(name, pipelines).map(({ pipeline, version }) => [
      html`<a href="#pipelines/${pipeline}">${pipeline}</a>`,
      version ? html`<code>${version}</code>` : "the latest when a run starts",
    ]);
    const choice =
      versions.length > 1 &&
      html`
      <${Field} label="Version" value=${version.reference} onChange=${typed(setChosen)}
        choices=${versions.map(({ reference }) => reference)} />`;
    return html`
      <${Header} title=${name} note=${version.world}>
        ${session.mayWrite && html`<${Button} kind="quiet" act=${remove}>Delete<//>`}
      <//>
      <div class="pair">
        <${Card} title="Versions"><${Table} headings=${["Reference", "#Size", "Uploaded"]} rows=${uploads} /><//>
        <${Card} title="Used by"><${Table} headings=${["Pipeline", "Version"]} rows=${uses} empty="No pipeline uses it." /><//>
      </div>
      <${Card} title="Config" tools=${choice}><${ConfigSchema} schema=${version.config_schema} /><//>
      ${session.mayWrite && html`<${SampleTrial} name=${name} version=${version} />`}`;
  }
  return loaded(loading, show);
}

/** @param {{ schema: Json }} props */
function ConfigSchema({ schema }) {
  const rows = Object.entries(schema?.properties ?? {}).map(([key, property]) => [
    html`<code>${key}</code>`,
    String(property?.enum ?? property?.type ?? "any"),
    Array.isArray(schema.required) && schema.required.includes(key)
      ? "required"
      : (JSON.stringify(property?.default) ?? "–"),
    String(property?.description ?? ""),
  ]);
  return html`
    <${Table} headings=${["Key", "Type", "Default", "Meaning"]} rows=${rows} empty="Its schema names no keys." />
    <details><summary>As JSON Schema</summary><pre>${JSON.stringify(schema, null, 2)}</pre></details>`;
}

/** @param {{ name: string, version: ComponentVersion }} props */
function SampleTrial({ name, version }) {
  const form = useRef(/** @type {HTMLFormElement | null} */ (null));
  const [outcome, setOutcome] = useState(/** @type {{ of?: string, content?: Children }} */ ({}));
  const [, setEdits] = useState(0);
  const input = () => JSON.stringify([version.sha256, form.current && fieldsOf(form.current)]);
  async function test() {
    const [of, fields] = [input(), fieldsOf(/** @type {HTMLFormElement} */ (form.current))];
    try {
      const report = await api("POST", ["components", name, "test"], {
        version: version.sha256,
        sample: fields.sample,
        config: JSON.parse(fields.config.trim() || "{}"),
        types: pairsOf(fields.types, "Types"),
        files: pairsOf(fields.files, "Files"),
        key: listOf(fields.key, /,/),
      });
      setOutcome({ of, content: html`<${Report} ...${report} />` });
    } catch (error) {
      const problem =
        error instanceof SyntaxError
          ? { message: `the config is not JSON: ${error.message}` }
          : error;
      setOutcome({ of, content: html`<${Notice} problem=${problem} />` });
    }
  }
  return html`
    <${Card} title="Try it on a sample">
      <form class="body" ref=${form} onInput=${() => setEdits((edits) => edits + 1)} onSubmit=${(/** @type {Event} */ event) => event.preventDefault()}>
        <div class="fields">
          <${Field} label="Sample" name="sample" rows="5" placeholder=${"id,email\n1,ada@example.com"} hint="CSV with a header, or JSON Lines." />
          <${Field} label="Config" name="config" rows="5" placeholder="{}" hint="As JSON." />
        </div>
        <details>
          <summary>Types, key and files</summary>
          <div class="fields">
            <${Field} label="Types" name="types" rows="2" placeholder="total = DECIMAL(10,2)" hint="In place of those that the values suggest." />
            <${Field} label="Files" name="files" rows="2" placeholder="table = uploads/countries.csv" />
            <${Field} label="Key" name="key" placeholder="id" />
          </div>
        </details>
        <div><${Button} kind="primary" act=${test}>Try<//></div>
        ${outcome.of === input() && outcome.content}
      </form>
    <//>`;
}

/** @param {{ output_columns: { name: string }[], rows: Json[], problems: string[] }} report */
function Report({ output_columns, rows, problems }) {
  const output = rows.flatMap((row) => row.output);
  const rejected = rows.flatMap((row, index) => (row.rejected ? [[index + 1, row.rejected]] : []));
  const counts = `Rows in: ${count(rows.length)}, out: ${count(output.length)}, rejected: ${count(rejected.length)}.`;
  const cut =
    Math.max(output.length, rejected.length) > MOST_ROWS
      ? ` The first ${MOST_ROWS} are shown.`
      : "";
  return html`
    ${problems.map((message) => html`<${Notice} problem=${{ message }} />`)}
    <${Banner} tone=${problems.length + rejected.length ? "warn" : "good"} text=${counts + cut} />
    <${Grid} columns=${output_columns} rows=${output.slice(0, MOST_ROWS)} empty="No row comes out." />
    ${rejected.length > 0 && html`<${Table} headings=${["Row", "Rejected because"]} rows=${rejected.slice(0, MOST_ROWS)} />`}`;
}
