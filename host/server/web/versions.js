// A pipeline's versions, and what each has changed.
import { get, session } from "./api.js";
import { when, who } from "./format.js";
import { loaded, useLoad } from "./loading.js";
import { diffLines, html, useMemo, useState } from "./vendor.js";
import { Button, Card, Pager, badge } from "./widgets.js";

const [PAGE, CONTEXT_LINES] = [10, 3];

/** @param {{ before: string, after: string }} props */
export function Diff({ before, after }) {
  const lines = useMemo(() => {
    // Where comparing takes too long, all has changed.
    const parts = diffLines(before, after, {
      timeout: 500,
      ignoreNewlineAtEof: true,
      stripTrailingCr: true,
    }) ?? [
      { value: before, removed: true, added: false },
      { value: after, removed: false, added: true },
    ];
    return parts.flatMap(({ value, added, removed }) => {
      const tag = added ? "ins" : removed ? "del" : "span";
      const texts = value.replace(/\n$/, "").split("\n");
      if (tag === "span" && texts.length > 2 * CONTEXT_LINES + 1) {
        texts.splice(CONTEXT_LINES, texts.length - 2 * CONTEXT_LINES, "⋯");
      }
      return texts.map((text) => html`<${tag}>${text}<//>`);
    });
  }, [before, after]);
  return html`<pre class="diff">${lines}</pre>`;
}

/** @param {{ status: PipelineStatus, restore: (text: string) => unknown }} props */
export function Versions({ status: { name, version: latest, run }, restore }) {
  const [skipped, setSkipped] = useState(0);
  const first = latest - skipped;
  const loading = useLoad(
    () => get(["pipelines", name, "versions"], { before: first + 1 }),
    [first],
  );
  /** @param {Pipeline} pipeline @param {Pipeline} [earlier] */
  function card({ version, text, saved_at, saved_by }, earlier) {
    const title = html`
      Version ${version} ${version === latest && badge("latest")} ${run && !run.ended_at && run.version === version && badge("running")}
      <small class="remark">${saved_by ? `${who(saved_by)}, ` : ""}${when(saved_at)}</small>`;
    const tools =
      session.mayWrite &&
      version !== latest &&
      html`<${Button} act=${() => restore(text)}>Open in the editor<//>`;
    return html`<${Card} title=${title} tools=${tools}><${Diff} before=${earlier?.text ?? ""} after=${text} /><//>`;
  }
  return loaded(
    loading,
    (/** @type {Pipeline[]} */ versions) => html`
    ${versions.slice(0, PAGE).map((pipeline, index) => card(pipeline, versions[index + 1]))}
    <${Pager} label="Versions ${first} to ${Math.max(1, first - PAGE + 1)}"
      back=${skipped > 0 && (() => setSkipped(skipped - PAGE))} on=${first > PAGE && (() => setSkipped(skipped + PAGE))} />`,
  );
}
