// The parts that pages are made of. Text only ever becomes a text node, so no name can be markup.
import { html, useState } from "./vendor.js";

/** Says "problem" when a button's action has failed, and again without one when the next begins. */
export const actions = new EventTarget();

/** Shows what stands between backticks as code. @param {string} text */
export const prose = (text) =>
  text.split(/`([^`]*)`/).map((part, index) => (index % 2 ? html`<code>${part}</code>` : part));

/** @param {{ problem: Problem, children?: Children }} props */
export function Notice({ problem: { line, message, help }, children }) {
  return html`
    <div class="banner bad" role="alert">
      <div>
        <strong>${line ? `Line ${line}: ` : ""}${prose(message)}</strong>
        ${help && html`<div>${prose(help)}</div>`}
      </div>
      <div class="actions">${children}</div>
    </div>`;
}

/** @param {{ tone: "good" | "warn" | "info", text: Children, children?: Children }} props */
export const Banner = ({ tone, text, children }) => html`
  <div class="banner ${tone}" role="status">
    <div>${typeof text === "string" ? prose(text) : text}</div>
    <div class="actions">${children}</div>
  </div>`;

/** It is disabled while it acts, and its failure is shown.
 * @param {{ act: () => unknown, kind?: string, children: Children }} props */
export function Button({ act, kind, children }) {
  const [isBusy, setBusy] = useState(false);
  async function press() {
    setBusy(true);
    actions.dispatchEvent(new CustomEvent("problem"));
    try {
      await act();
    } catch (detail) {
      actions.dispatchEvent(new CustomEvent("problem", { detail }));
    }
    setBusy(false);
  }
  return html`<button type="button" class=${kind} disabled=${isBusy} onClick=${press}>${children}</button>`;
}

/** @param {{ title: Children, note?: Children, children?: Children }} props */
export const Header = ({ title, note, children }) => html`
  <header>
    <div><h1>${title}</h1>${note && html`<small>${note}</small>`}</div>
    <div class="actions">${children}</div>
  </header>`;

/** @param {{ title?: Children, tools?: Children, children: Children }} props */
export const Card = ({ title, tools, children }) => html`
  <section class="card">
    ${(title || tools) && html`<div class="bar">${title && html`<h2>${title}</h2>`}<div class="actions">${tools}</div></div>`}
    ${children}
  </section>`;

/** @param {string} word */
export const badge = (word) => html`<span class="badge ${word}">${word}</span>`;

/** @param {{ figures: Record<string, Children> }} props Those without a value are left out. */
export function Figures({ figures }) {
  const known = Object.entries(figures).filter(([, value]) => value != null && value !== false);
  return html`<dl>${known.map(([label, value]) => html`<div class="card"><dt>${label}</dt><dd>${value}</dd></div>`)}</dl>`;
}

/** A heading that starts with `#` is that of numbers. On a phone each row becomes a list.
 * @param {{ headings: string[], rows: Children[][], empty?: string }} props */
export function Table({ headings, rows, empty }) {
  if (rows.length === 0) return html`<p class="empty">${empty}</p>`;
  const columns = headings.map((text) => ({
    label: text.replace(/^#/, ""),
    kind: text.startsWith("#") ? "number" : undefined,
  }));
  const cell = (/** @type {Children} */ content, /** @type {number} */ index) =>
    html`<td class=${columns[index].kind} data-label=${columns[index].label}><div>${content}</div></td>`;
  return html`
    <div class="scroll">
      <table class="list">
        <thead><tr>${columns.map(({ label, kind }) => html`<th class=${kind}>${label}</th>`)}</tr></thead>
        <tbody>${rows.map((row) => html`<tr>${row.map(cell)}</tr>`)}</tbody>
      </table>
    </div>`;
}

/** A source's value. @param {string | null} value */
export const valueOf = (value) =>
  value === null ? html`<i>NULL</i>` : value.slice(0, 200) + (value.length > 200 ? "…" : "");

/** Rows of data. @param {{ columns: { name: string }[], rows: (string | null)[][], empty: string }} props */
export function Grid({ columns, rows, empty }) {
  if (rows.length === 0) return html`<p class="empty">${empty}</p>`;
  return html`
    <div class="scroll">
      <table class="grid">
        <thead><tr>${columns.map(({ name }) => html`<th>${name}</th>`)}</tr></thead>
        <tbody>${rows.map((row) => html`<tr>${row.map((value) => html`<td>${valueOf(value)}</td>`)}</tr>`)}</tbody>
      </table>
    </div>`;
}

/** @param {{ label: string, back: false | (() => void), on: false | (() => void) }} props */
export const Pager = ({ label, back, on }) =>
  (back || on) &&
  html`
    <div class="pager">
      <small>${label}</small>
      <button type="button" disabled=${!back} onClick=${back || undefined}>Previous</button>
      <button type="button" disabled=${!on} onClick=${on || undefined}>Next</button>
    </div>`;

/** A labelled input. With `choices` it is a list, and with `rows` a text area. `initial` is its first value.
 * @param {{ label: string, hint?: string | null, choices?: (string | string[])[], initial?: string } & Record<string, Json>} props */
export function Field({ label, hint, choices, initial, ...attributes }) {
  const shared = { "aria-label": label, autocomplete: "off", spellcheck: false, ...attributes };
  const option = (/** @type {string | string[]} */ choice) => {
    const [value, text] = typeof choice === "string" ? [choice, choice] : choice;
    return html`<option value=${value} defaultSelected=${value === initial}>${text}</option>`;
  };
  const input = choices
    ? html`<select ...${shared}>${choices.map(option)}</select>`
    : html`<${attributes.rows ? "textarea" : "input"} defaultValue=${initial} ...${shared} />`;
  return html`<label><span>${label}</span>${input}${hint && html`<small>${prose(hint)}</small>`}</label>`;
}

/** @param {{ label: string } & Record<string, Json>} props */
export const Check = ({ label, ...attributes }) =>
  html`<label class="check"><input type="checkbox" ...${attributes} /><span>${label}</span></label>`;

/** The handler of an input that gives its text to `take`. @param {(text: string) => void} take */
export const typed = (take) => (/** @type {Event} */ event) =>
  take(/** @type {HTMLInputElement} */ (event.currentTarget).value);

/** @param {HTMLFormElement} form @returns {Record<string, string>} */
export const fieldsOf = (form) =>
  Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, String(value)]));

/** @param {{ accept?: string, title: string, hint: string, upload: (file: File) => Promise<unknown> }} props */
export function DropZone({ accept, title, hint, upload }) {
  const [[busy, problem], setState] = useState(/** @type {[string?, Problem?]} */ ([]));
  const [isOver, setOver] = useState(false);
  async function take(/** @type {FileList | null | undefined} */ files) {
    try {
      for (const file of [...(files ?? [])]) {
        setState([file.name]);
        await upload(file);
      }
      setState([]);
    } catch (problem) {
      setState([undefined, /** @type {Problem} */ (problem)]);
    }
  }
  const drag = (/** @type {DragEvent} */ event) => {
    event.preventDefault();
    setOver(event.type === "dragover");
    if (event.type === "drop") take(event.dataTransfer?.files);
  };
  const pick = (/** @type {{ currentTarget: HTMLInputElement }} */ { currentTarget: input }) =>
    take(input.files).then(() => (input.value = ""));
  return html`
    <label class="drop ${isOver ? "over" : ""}" onDragOver=${drag} onDragLeave=${drag} onDrop=${drag}>
      <input type="file" multiple accept=${accept} onChange=${pick} />
      <strong>${busy ? `Uploading and checking ${busy}…` : title}</strong>
      <small>${prose(hint)}</small>
    </label>
    ${problem && html`<${Notice} problem=${problem} />`}`;
}
