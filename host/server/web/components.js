// Uploading and listing components.
import { api, get, overview, session } from "./api.js";
import { when } from "./format.js";
import { loaded, useLoad } from "./loading.js";
import { html } from "./vendor.js";
import { Card, DropZone, Header, Table } from "./widgets.js";

/** The pipelines that name a component, each with how it does.
 * @param {string} name @param {PipelineStatus[]} pipelines */
export const usesOf = (name, pipelines) =>
  pipelines.flatMap((pipeline) =>
    [...new Set(pipeline.components)]
      .filter((reference) => reference.split("@")[0].replace(/\.wasm$/, "") === name)
      .map((reference) => ({ pipeline: pipeline.name, version: reference.split("@").at(1) })),
  );

export function ComponentsPage() {
  const loading = useLoad(() => Promise.all([get(["components"]), overview()]));
  /** @param {[Component[], PipelineStatus[]]} answers */
  function show([components, pipelines]) {
    const rows = components.map(({ name, versions }) => [
      html`<a href="#components/${name}">${name}</a>`,
      versions.at(-1)?.world,
      html`<code>${versions.at(-1)?.reference}</code>`,
      [...new Set(usesOf(name, pipelines).map((use) => use.pipeline))].join(", ") || "–",
      when(versions.at(-1)?.uploaded_at ?? null),
    ]);
    return html`<${Table} headings=${["Name", "Kind", "Latest", "Used by", "Uploaded"]} rows=${rows} empty="No components yet." />`;
  }
  return html`
    <${Header} title="Components" />
    ${
      session.mayWrite &&
      html`
      <${DropZone} accept=".wasm,.py,.js,.ts" title="Drop a .wasm component or a .py, .js or .ts script here, or choose one"
        hint=${"A pipeline uses it as `component: NAME`, or as `NAME@VERSION` to keep one version."}
        upload=${(/** @type {File} */ file) => api("PUT", ["components", file.name], file)} />`
    }
    <${Card}>${loaded(loading, show)}<//>`;
}
