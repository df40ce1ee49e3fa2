// Keeps what a page shows in step with the server.
import { server } from "./api.js";
import { html, useEffect, useState } from "./vendor.js";
import { Notice } from "./widgets.js";

/** How often, in milliseconds, something that changes by itself is read again. */
export const LIVE = 1000;

/** @template T @typedef {{ data?: T, problem?: Problem }} Loading */

/** Calls `load` now, after each change that this page makes, and every `interval` if there is one.
 * `data` is never that of other `inputs`.
 * @template T @param {() => Promise<T>} load @param {unknown[]} [inputs] @param {number} [interval]
 * @returns {Loading<T>} */
export function useLoad(load, inputs = [], interval = 0) {
  const key = JSON.stringify(inputs);
  const [state, setState] = useState(/** @type {Loading<T> & { key?: string }} */ ({}));
  useEffect(() => {
    let [turn, timer] = [0, 0];
    async function refresh() {
      const [own, started] = [++turn, Date.now()];
      clearTimeout(timer);
      const result = await load().then(
        (data) => ({ data, problem: undefined }),
        (problem) => ({ problem }),
      );
      if (own !== turn) return;
      setState((before) => ({ ...(before.key === key && before), ...result, key }));
      const pause = interval || (result.problem && 3 * LIVE);
      // What is costly for the server is asked for less often.
      if (pause)
        timer = setTimeout(
          refresh,
          Math.max(pause, Math.min(3 * (Date.now() - started), 30 * LIVE)),
        );
    }
    refresh();
    server.addEventListener("changed", refresh);
    return () => {
      turn++;
      clearTimeout(timer);
      server.removeEventListener("changed", refresh);
    };
  }, [key, interval]);
  return state.key === key ? state : {};
}

/** What could not be read again is dimmed, since it may no longer be true.
 * @template T @param {Loading<T>} loading @param {(data: T) => Children} show */
export function loaded({ data, problem }, show) {
  const waiting = !problem && html`<p class="empty">Loading…</p>`;
  return html`
    ${problem && html`<${Notice} problem=${problem} />`}
    ${data === undefined ? waiting : html`<div class=${problem && "stale"}>${show(data)}</div>`}`;
}

/** Pages through records that come the latest first.
 * @template {{ id: string }} T
 * @param {(page: { before?: string, limit: number }) => Promise<T[]>} load
 * @param {unknown[]} inputs @param {number} [interval] */
export function usePages(load, inputs, interval) {
  const [SIZE, key] = [25, JSON.stringify(inputs)];
  const [place, setPlace] = useState({ key, cursors: /** @type {string[]} */ ([]) });
  const cursors = place.key === key ? place.cursors : [];
  const before = cursors.at(-1);
  const { data, problem } = useLoad(
    () => load({ before, limit: SIZE + 1 }),
    [key, before],
    interval,
  );
  const first = cursors.length * SIZE;
  const hasMore = data !== undefined && data.length > SIZE;
  return {
    page: { data: data?.slice(0, SIZE), problem },
    beyond: data?.slice(SIZE) ?? [],
    pager: {
      label: `${first + 1} to ${first + Math.min(SIZE, data?.length ?? 0)}`,
      back: first > 0 && (() => setPlace({ key, cursors: cursors.slice(0, -1) })),
      on: hasMore && (() => setPlace({ key, cursors: [...cursors, data[SIZE - 1].id] })),
    },
  };
}
