// Editing, checking and planning a pipeline's text. A result is shown only beside the text that it is of.
import { api, session } from "./api.js";
import { Editor } from "./editor.js";
import { mayLeave } from "./navigation.js";
import { Plan } from "./plan.js";
import { Advice } from "./run_actions.js";
import { html, useEffect, useState } from "./vendor.js";
import { Button } from "./widgets.js";

const TYPING_PAUSE = 600;

/** @typedef {{ text?: string, problem?: Problem, plan?: Json, preview?: Promise<Json> }} Result */

/** @param {object} props
 * @param {string} props.name
 * @param {boolean} props.isNew
 * @param {ReturnType<typeof import("./draft.js").useDraft>} props.draft
 * @param {import("./completion.js").Vocabulary} props.vocabulary
 * @param {() => unknown} props.save
 * @param {import("./run_actions.js").Start} props.start */
export function Workbench({ name, isNew, draft, vocabulary, save, start }) {
  const { text, isUnsaved } = draft;
  const [checked, setChecked] = useState(/** @type {Result} */ ({}));
  const [planned, setPlanned] = useState(/** @type {Result} */ ({}));
  const send = (/** @type {string} */ verb) =>
    api("POST", ["pipelines", name || "draft", verb], { text });
  useEffect(() => {
    if (!isUnsaved) return;
    let isCurrent = true;
    const check = () =>
      send("check").catch((problem) => isCurrent && setChecked({ text, problem }));
    const timer = setTimeout(check, TYPING_PAUSE);
    return () => {
      isCurrent = false;
      clearTimeout(timer);
      setChecked({});
    };
  }, [text, isUnsaved]);
  async function plan() {
    setPlanned({});
    await send("plan").then(
      (plan) =>
        setPlanned({ text, plan, preview: send("preview").catch((problem) => ({ problem })) }),
      (problem) => setPlanned({ text, problem }),
    );
  }
  const current = [planned, checked].filter((result) => result.text === text);
  const problem = current.find((result) => result.problem)?.problem;
  return html`
    <${Editor} text=${text} onChange=${draft.change} problem=${problem} vocabulary=${vocabulary} isReadOnly=${!session.mayWrite} />
    ${
      session.mayWrite &&
      html`
      <div class="bar">
        <small class=${isUnsaved ? "warning" : ""}>${isUnsaved || isNew ? "Not saved." : "Saved."} Ctrl+Space offers keys, and pointing at a key explains it.</small>
        <div class="actions">
          ${isUnsaved && html`<${Button} kind="quiet" act=${mayLeave}>Discard<//>`}
          <${Button} act=${plan}>Plan<//>
          <${Button} kind=${isUnsaved ? "primary" : ""} act=${save}>Save<//>
        </div>
      </div>`
    }
    ${problem && html`<${Advice} problem=${problem} start=${start} />`}
    ${planned.text === text && planned.plan && html`<${Plan} plan=${planned.plan} preview=${planned.preview} />`}`;
}
