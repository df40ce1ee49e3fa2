// A pipeline's text while it is edited. The tab keeps an unsaved one, so that it outlasts a sign-in.
import { api, get, session } from "./api.js";
import { ask } from "./dialog.js";
import { who } from "./format.js";
import { releaseUnsaved, useUnsaved } from "./navigation.js";
import { html, useState } from "./vendor.js";
import { Diff } from "./versions.js";

/** `base` is the version that the user has begun from, or 0. @typedef {{ text: string, base: number }} Edit */

/** @param {string} name Empty for a new pipeline. @param {{ text: string, version: number }} saved */
export function useDraft(name, saved) {
  const key = `millrace.draft/${session.tenant}/${name}`;
  /** @type {() => Edit | null} */
  const kept = () => (session.mayWrite ? JSON.parse(sessionStorage.getItem(key) ?? "null") : null);
  const [edit, setEdit] = useState(kept);
  // Until the page has read it back, the text that was just saved is newer than `saved`.
  const [written, setWritten] = useState(saved);
  const latest = written.version > saved.version ? written : saved;
  const { text, base } = edit ?? { text: latest.text, base: latest.version };

  function keep(/** @type {Edit | null} */ edit) {
    if (edit) sessionStorage.setItem(key, JSON.stringify(edit));
    else sessionStorage.removeItem(key);
    setEdit(edit);
  }
  const isUnsaved = text !== latest.text;
  useUnsaved(isUnsaved, () => keep(null));

  /** Gives whether it is saved. @param {string} name */
  async function save(name) {
    async function put(/** @type {number} */ base_version) {
      /** @type {Pipeline} */
      const pipeline = await api("PUT", ["pipelines", name], { text, base_version });
      // The user may have typed on meanwhile.
      const typed = kept()?.text ?? text;
      setWritten(pipeline);
      keep(typed === text ? null : { text: typed, base: pipeline.version });
      if (typed === text) releaseUnsaved();
      return true;
    }
    return put(base).catch(async (/** @type {Problem} */ refusal) => {
      if (refusal.status !== 409 || base === 0) throw refusal;
      /** @type {Pipeline} */
      const theirs = await get(["pipelines", name]).catch(() => Promise.reject(refusal));
      if (theirs.version === base) throw refusal;
      const body = html`
        <p>${who(theirs.saved_by)} has saved version ${theirs.version} since you opened version ${base}. Your text would change theirs like this:</p>
        <${Diff} before=${theirs.text} after=${text} />`;
      const act = () => put(theirs.version);
      return ask({
        title: "Not saved",
        body,
        label: "Replace their version",
        isDangerous: true,
        act,
      });
    });
  }
  const change = (/** @type {string} */ text) => keep(text === latest.text ? null : { text, base });
  return { text, isUnsaved, change, save, discard: () => keep(null) };
}
