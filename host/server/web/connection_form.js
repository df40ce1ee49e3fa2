// The form of a connection, made from its connector's keys.
//
// Its fields are named `set:KEY` for a value, `drop:KEY` for a saved secret that is to go, and
// `key:N` with `value:N` for a key that the user names.
import { api } from "./api.js";
import { html, useEffect, useRef, useState } from "./vendor.js";
import { Banner, Check, Field, Notice, fieldsOf, prose, typed } from "./widgets.js";

/** A saved secret stays unless it is typed anew or dropped.
 * @param {Record<string, string>} fields @param {Connection} [saved] */
export function requestOf(fields, saved) {
  /** @type {Map<string, string>} */
  const settings = new Map();
  for (const [field, text] of Object.entries(fields)) {
    const [, kind, rest] = /^(set|key):(.*)$/s.exec(field) ?? [];
    const [key, value] = kind === "set" ? [rest, text] : [text.trim(), fields[`value:${rest}`]];
    if (kind === "key" && !key !== !value) throw { message: "each key needs a name and a value" };
    if (!kind || !value) continue;
    if (settings.has(key)) throw { message: `\`${key}\` is given twice` };
    settings.set(key, value);
  }
  const keep = saved?.secrets.filter((key) => !settings.has(key) && !fields[`drop:${key}`]);
  return { type: fields.type, settings: Object.fromEntries(settings), keep, is_new: !saved };
}

/** @param {{ saved?: Connection, types: { type: string, keys: ConnectionKey[] }[] }} props */
export function ConnectionForm({ saved, types }) {
  const [type, setType] = useState(saved?.type ?? "mysql");
  const keys = types.find((known) => known.type === type)?.keys ?? [];
  const send = (/** @type {Record<string, string>} */ fields) =>
    api("POST", ["connections", fields.name.trim() || "draft", "test"], {
      draft: { ...requestOf(fields, saved), is_new: false },
      bucket: fields.bucket,
    });
  return html`
    <div class="fields">
      <${Field} label="Name" name="name" required initial=${saved?.name} readonly=${!!saved} />
      <${Field} label="Type" name="type" value=${type} onChange=${typed(setType)}
        choices=${saved ? [type] : types.map((known) => known.type)} />
    </div>
    <${Keys} key=${type} keys=${keys} saved=${saved} />
    ${type !== "variables" && html`<${Trial} key="trial ${type}" type=${type} send=${send} />`}`;
}

/** @param {{ keys: ConnectionKey[], saved?: Connection }} props */
function Keys({ keys, saved }) {
  const isVariables = keys.length === 0;
  const [ownKeys, setOwnKeys] = useState(isVariables && !saved ? 1 : 0);
  const families = keys.filter(({ name }) => name.endsWith("*"));
  const named = keys.filter((key) => !families.includes(key));
  const stored = [...Object.keys(saved?.settings ?? {}), ...(saved?.secrets ?? [])];
  const others = stored.filter((name) => !named.some((key) => key.name === name));
  const isInFront = (/** @type {ConnectionKey} */ key) =>
    key.is_common || stored.includes(key.name);
  const setting = (/** @type {Partial<ConnectionKey>} */ key) =>
    html`<${Setting} spec=${key} saved=${saved} />`;
  const explanation = isVariables
    ? "A pipeline writes `${NAME}` for each, as for a mask's key. All are kept secret."
    : families.map(({ name, description }) => `\`${name}\`: ${description}`).join(" ");
  return html`
    <div class="fields">
      ${named.filter(isInFront).map(setting)}
      ${others.map((name) => setting({ name, is_secret: saved?.secrets.includes(name) }))}
    </div>
    ${
      !named.every(isInFront) &&
      html`
      <details>
        <summary>More settings</summary>
        <div class="fields">${named.filter((key) => !isInFront(key)).map(setting)}</div>
      </details>`
    }
    ${Array.from(
      { length: ownKeys },
      (_, index) => html`
      <div class="fields">
        <${Field} label=${isVariables ? "Variable" : "Key"} name="key:${index}" />
        <${Field} label="Value" name="value:${index}" type="password" autocomplete="new-password" />
      </div>`,
    )}
    ${
      explanation &&
      html`
      <div class="beside">
        <button type="button" onClick=${() => setOwnKeys(ownKeys + 1)}>Add a ${isVariables ? "variable" : "key"}</button>
        <small>${prose(explanation)}</small>
      </div>`
    }`;
}

/** @param {{ spec: Partial<ConnectionKey> & { name: string }, saved?: Connection }} props */
function Setting({ spec, saved }) {
  const { name, choices = [] } = spec;
  const [isKept, initial] = [saved?.secrets.includes(name), saved?.settings[name]];
  const usual = ["", spec.default ? `${spec.default} (default)` : "default"];
  // A saved word may be in another case than its choice.
  const words = new Set([...choices, ...(initial ? [initial] : [])]);
  const input = choices.length
    ? { choices: [usual, ...words] }
    : spec.is_multiline
      ? { rows: 2 }
      : spec.is_secret && { type: "password", autocomplete: "new-password" };
  return html`
    <div>
      <${Field} label=${name} name="set:${name}" hint=${spec.description} initial=${initial} ...${input}
        required=${spec.is_required && !isKept} placeholder=${isKept ? "saved; empty keeps it" : (spec.default ?? "")} />
      ${isKept && html`<${Check} label="Remove the saved ${name}" name="drop:${name}" />`}
    </div>`;
}

/** A button that tests the form which it is in, with the outcome for as long as that is unchanged.
 * @param {{ type: string, send: (fields: Record<string, string>) => Promise<Json>, startsAtOnce?: boolean }} props */
export function Trial({ type, send, startsAtOnce }) {
  const button = useRef(/** @type {HTMLButtonElement | null} */ (null));
  const turn = useRef(0);
  const [outcome, setOutcome] = useState(/** @type {Children} */ (null));
  /** @param {Children} content */
  function begin(content) {
    setOutcome(content);
    return ++turn.current;
  }
  async function test() {
    const own = begin(html`<${Banner} tone="info" text="Connecting…" />`);
    let content;
    try {
      const { message } = await send(
        fieldsOf(/** @type {HTMLFormElement} */ (button.current?.form)),
      );
      content = html`<${Banner} tone="good" text=${message} />`;
    } catch (problem) {
      content = html`<${Notice} problem=${problem} />`;
    }
    if (own === turn.current) setOutcome(content);
  }
  useEffect(() => {
    button.current?.form?.addEventListener("input", () => begin(null));
    if (startsAtOnce) test();
  }, []);
  return html`
    ${type === "s3" && html`<${Field} label="Bucket" name="bucket" hint="Only for the test, which lists it." />`}
    <div class="beside">
      <button type="button" ref=${button} onClick=${test}>Test</button>
      <small>It connects as a pipeline would, and writes nothing.</small>
    </div>
    ${outcome}`;
}
