// Questions and forms that lie over the page.
import { html, render, useState } from "./vendor.js";
import { Notice, fieldsOf } from "./widgets.js";

/** @typedef {object} Question
 * @property {string} title
 * @property {Children} body
 * @property {string} [label] That of the button which agrees. Without it, the dialog only informs.
 * @property {boolean} [isDangerous]
 * @property {(fields: Record<string, string>) => unknown} [act] If it fails, the dialog says why and stays. */

/** Gives whether the user has agreed, once `act` has succeeded.
 * @param {Question} question @returns {Promise<boolean>} */
export function ask(question) {
  const dialog = document.body.appendChild(document.createElement("dialog"));
  let isEdited = false;
  dialog.ariaLabel = question.title;
  dialog.oninput = () => (isEdited = true);
  // Escape is pressed by accident, unlike the button.
  dialog.oncancel = (event) => {
    if (isEdited && !confirm("Discard what you have entered?")) event.preventDefault();
  };
  render(html`<${Form} ...${question} dialog=${dialog} />`, dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      render(null, dialog);
      dialog.remove();
      resolve(dialog.returnValue === "agreed");
    };
  });
}

/** @param {Question & { dialog: HTMLDialogElement }} props */
function Form({ title, body, label, isDangerous, act, dialog }) {
  const [[isBusy, problem], setState] = useState(/** @type {[boolean, Problem?]} */ ([false]));
  async function submit(/** @type {Event & { currentTarget: HTMLFormElement }} */ event) {
    event.preventDefault();
    setState([true]);
    try {
      await act?.(fieldsOf(event.currentTarget));
      dialog.close("agreed");
    } catch (problem) {
      setState([false, /** @type {Problem} */ (problem)]);
    }
  }
  return html`
    <form onSubmit=${submit}>
      <h2>${title}</h2>
      <div class="body">${body}</div>
      ${problem && html`<${Notice} problem=${problem} />`}
      <div class="actions">
        <button type="button" onClick=${() => dialog.close()}>${label ? "Back" : "Close"}</button>
        ${label && html`<button class=${isDangerous ? "danger" : "primary"} disabled=${isBusy}>${label}</button>`}
      </div>
    </form>`;
}
