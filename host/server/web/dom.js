// Builds elements. Text only ever becomes a text node, so no name or log line can be markup.

/** @typedef {Node | string | null | undefined | false} Child */
/** @typedef {Record<string, string | number | boolean | undefined | ((event: any) => unknown)>} Attributes */

/** @param {Element} element @param {(Child | Child[])[]} children */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat().filter((child) => child != null && child !== false));
}

/** @template {Element} E @param {E} element @param {Attributes} attributes @param {(Child | Child[])[]} children */
function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (value !== undefined && value !== false) element.setAttribute(name, String(value));
  }
  fill(element, ...children);
  return element;
}

/** @template {keyof HTMLElementTagNameMap} T @param {T} tag @param {Attributes} attributes @param {(Child | Child[])[]} children */
export function html(tag, attributes = {}, ...children) {
  return build(document.createElement(tag), attributes, children);
}

/** @param {keyof SVGElementTagNameMap} tag @param {Attributes} attributes @param {(Child | Child[])[]} children */
export function svg(tag, attributes = {}, ...children) {
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** A heading that starts with `#` is that of a column of numbers.
 * @param {string[]} headings @param {(Child | Child[])[][]} rows @param {string} empty */
export function table(headings, rows, empty) {
  if (rows.length === 0) return html("p", { class: "empty" }, empty);
  const kind = (/** @type {number} */ index) => ({
    class: headings[index].startsWith("#") && "number",
  });
  const head = headings.map((text, index) => html("th", kind(index), text.replace(/^#/, "")));
  const body = rows.map((row) =>
    html(
      "tr",
      {},
      row.map((cell, index) => html("td", kind(index), cell)),
    ),
  );
  return html(
    "div",
    { class: "scroll" },
    html("table", {}, html("thead", {}, html("tr", {}, head)), html("tbody", {}, body)),
  );
}

/** @param {Child | Child[]} title @param {(Child | Child[])[]} content */
export const card = (title, ...content) =>
  html("section", { class: "card" }, title && html("h2", {}, title), ...content);

/** @param {Child | Child[]} title @param {Child[]} actions */
export const header = (title, ...actions) =>
  html("header", {}, html("h1", {}, title), html("div", { class: "actions" }, actions));

/** @param {string} label @param {HTMLElement} input */
export const field = (label, input) => html("label", {}, html("span", {}, label), input);

/** @param {string} word */
export const badge = (word) => html("span", { class: `badge ${word}` }, word);

/** @param {any} problem */
export function notice(problem) {
  const place = problem.line ? `Line ${problem.line}: ` : "";
  return html(
    "div",
    { class: "problem", role: "alert" },
    html("strong", {}, place + problem.message),
    problem.help && html("div", {}, problem.help),
  );
}

/** It is disabled while it acts, and shows its failure in `outlet`.
 * @param {string} label @param {Element} outlet @param {() => unknown} act @param {string} [kind] */
export function button(label, outlet, act, kind) {
  const element = html("button", { type: "button", class: kind }, label);
  element.onclick = async () => {
    element.disabled = true;
    fill(outlet);
    try {
      await act();
    } catch (problem) {
      fill(outlet, notice(problem));
    }
    element.disabled = false;
  };
  return element;
}

/** @param {number} number */
export const count = (number) => Math.round(number).toLocaleString("en");

/** @param {string | null} time */
export const when = (time) => (time ? new Date(time).toLocaleString("sv") : "–");

/** @param {number} seconds */
export function span(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

/** Calls `update` now, and then again until it gives false or `page` is left.
 * @param {Element} page @param {Element} outlet @param {() => Promise<boolean>} update */
export async function repeat(page, outlet, update) {
  let goesOn = await update();
  let hasFailed = false;
  (async () => {
    while (goesOn) {
      await new Promise((resolve) => setTimeout(resolve, 1000));
      if (!page.isConnected) return;
      try {
        goesOn = await update();
        if (hasFailed) fill(outlet);
        hasFailed = false;
      } catch (problem) {
        fill(outlet, notice(problem));
        hasFailed = true;
      }
    }
  })();
}
