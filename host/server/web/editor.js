// A text area with line numbers, which shows an error at its line.

import { fill, html } from "./dom.js";

/** @param {string} text @param {boolean} isReadOnly */
export function editor(text, isReadOnly) {
  const area = html("textarea", {
    "aria-label": "Pipeline",
    spellcheck: "false",
    wrap: "off",
    readonly: isReadOnly,
  });
  const lines = html("div", { class: "lines", "aria-hidden": "true" });
  area.value = text;

  /** Draws the text in colour behind the area, whose text is transparent. @param {any} [problem] */
  function draw(problem) {
    const line = (/** @type {string} */ written, /** @type {number} */ index) => {
      const [, indent, key, value, comment] =
        /^([\s-]*)([\w.-]+:(?=\s|$))?(.*?)((?:(?<!\S)#.*)?)$/s.exec(written) ?? [];
      const isWrong = problem?.line === index + 1;
      const parts = [
        indent,
        html("b", {}, key),
        value,
        html("i", {}, comment),
        isWrong && html("em", {}, problem.message),
      ];
      return html("div", { class: isWrong && "wrong" }, parts);
    };
    fill(lines, area.value.split("\n").map(line));
  }

  area.addEventListener("input", () => draw());
  area.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.isComposing || isReadOnly) return;
    const line = area.value.slice(0, area.selectionStart).split("\n").at(-1) ?? "";
    const indent = (/^[ -]*/.exec(line)?.[0].length ?? 0) + (line.endsWith(":") ? 2 : 0);
    // Unlike a change of the value, this can be undone.
    if (document.execCommand("insertText", false, `\n${" ".repeat(indent)}`))
      event.preventDefault();
  });
  draw();
  return { element: html("div", { class: "editor" }, html("div", {}, lines, area)), area, draw };
}
