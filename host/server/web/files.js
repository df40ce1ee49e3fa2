// Files that components read.
import { api, get, session } from "./api.js";
import { ask } from "./dialog.js";
import { size } from "./format.js";
import { loaded, useLoad } from "./loading.js";
import { html } from "./vendor.js";
import { Button, Card, DropZone, Header, Table } from "./widgets.js";

/** @typedef {{ name: string, path: string, size: number }} Upload */

/** @param {Upload} file */
async function remove({ name, path }) {
  /** @type {Pipeline[]} */
  const pipelines = await get(["pipelines"]);
  const naming = pipelines.filter(({ text }) => text.includes(path)).map(({ name }) => name);
  const effect = naming.length
    ? `These pipelines name it, and could not start without it: ${naming.join(", ")}.`
    : "No saved pipeline names it.";
  const act = () => api("DELETE", ["files", name]);
  const body = html`<p>${effect}</p>`;
  return ask({ title: `Delete ${name}?`, body, label: "Delete", isDangerous: true, act });
}

export function FilesPage() {
  const files = useLoad(() => get(["files"]));
  const row = (/** @type {Upload} */ file) => [
    html`<code>${file.path}</code>`,
    size(file.size),
    session.mayWrite && html`<${Button} kind="quiet" act=${() => remove(file)}>Delete<//>`,
  ];
  return html`
    <${Header} title="Files" />
    ${
      session.mayWrite &&
      html`
      <${DropZone} title="Drop a file here, or choose one" upload=${(/** @type {File} */ file) => api("PUT", ["files", file.name], file)}
        hint=${"A rule gives it to its component with `files: { table: uploads/NAME }`. It replaces a file of the same name."} />`
    }
    <${Card}>
      ${loaded(files, (all) => html`<${Table} headings=${["Path", "#Size", "#"]} rows=${all.map(row)} empty="No files yet." />`)}
    <//>`;
}
