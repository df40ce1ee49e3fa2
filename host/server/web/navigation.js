// Which page the address names, and the question before unsaved text is left.
import { ask } from "./dialog.js";
import { html, useEffect, useLayoutEffect, useState } from "./vendor.js";

/** Discards the unsaved text, while there is some. @type {(() => void) | null} */
let discard = null;

addEventListener("beforeunload", (event) => discard && event.preventDefault());

/** @param {boolean} isUnsaved @param {() => void} onDiscard */
export function useUnsaved(isUnsaved, onDiscard) {
  useLayoutEffect(() => {
    discard = isUnsaved ? onDiscard : null;
    return () => void (discard = null);
  });
}

/** For when the text has just been saved, or its pipeline deleted. */
export const releaseUnsaved = () => void (discard = null);

/** Asks if there is unsaved text, and discards that if the user agrees. */
export async function mayLeave() {
  if (!discard) return true;
  const body = html`<p>Your changes to the pipeline are not saved.</p>`;
  const act = () => {
    discard?.();
    releaseUnsaved();
  };
  return ask({ title: "Discard your changes?", body, label: "Discard", isDangerous: true, act });
}

/** @param {string} hash */
const partsOf = (hash) => hash.slice(1).split("/");

/** The page, its subject and its tab. A change of only the tab leaves nothing. */
export function useAddress() {
  const [hash, setHash] = useState(location.hash);
  useLayoutEffect(() => {
    async function follow() {
      const wanted = location.hash;
      const [from, to] = [hash, wanted].map((address) => partsOf(address).slice(0, 2).join("/"));
      if (from !== to && discard) {
        history.replaceState(null, "", hash);
        if (!(await mayLeave())) return;
        history.pushState(null, "", wanted || "#");
      }
      setHash(wanted);
    }
    addEventListener("hashchange", follow);
    return () => removeEventListener("hashchange", follow);
  }, [hash]);
  useEffect(() => void scrollTo(0, 0), [hash]);
  return partsOf(hash);
}
