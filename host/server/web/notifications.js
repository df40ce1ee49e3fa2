// Where the tenant is told of runs that fail or lag.
import { api, get, session } from "./api.js";
import { ask } from "./dialog.js";
import { span, when } from "./format.js";
import { LIVE, loaded, useLoad } from "./loading.js";
import { html } from "./vendor.js";
import { Banner, Button, Card, Field, Header, Notice } from "./widgets.js";

/** @param {Json} saved */
function edit({ origin, lag_seconds }) {
  const body = html`
    <${Field} label="Address" name="url" type="url" required=${!origin}
      placeholder=${origin ? "saved; leave it empty to keep it" : "https://hooks.example.com/…"}
      hint="It must be on one of the tenant's allowed hosts. It gets JSON, whose text a chat service shows." />
    <${Field} label="Lag" name="lag" required initial=${lag_seconds ? `${lag_seconds}s` : "5min"}
      hint="A run is reported once it is this far behind, or has waited this long." />`;
  const act = (/** @type {Record<string, string>} */ { url, lag }) =>
    api("PUT", ["notifications"], { url: url || null, lag });
  return ask({ title: "Notifications", body, label: "Save", act });
}

const remove = () =>
  ask({
    title: "Remove the address?",
    body: html`<p>Nobody is told any more when a run fails or lags.</p>`,
    label: "Remove",
    isDangerous: true,
    act: () => api("DELETE", ["notifications"]),
  });

/** @param {{ time: string, event: string, error: string | null }} delivery */
function outcome({ time, event, error }) {
  const subject = `The last message (\`${event}\`, ${when(time)})`;
  return error
    ? html`<${Notice} problem=${{ message: `${subject} did not arrive`, help: error }} />`
    : html`<${Banner} tone="good" text=${`${subject} was accepted.`} />`;
}

export function NotificationsPage() {
  const settings = useLoad(() => get(["notifications"]), [], 3 * LIVE);
  return loaded(
    settings,
    (saved) => html`
    <${Header} title="Notifications">
      ${
        session.mayWrite &&
        saved.origin &&
        html`
        <${Button} kind="quiet" act=${remove}>Remove<//>
        <${Button} act=${() => api("POST", ["notifications", "test"])}>Send a test<//>`
      }
      ${session.mayWrite && html`<${Button} kind="primary" act=${() => edit(saved)}>${saved.origin ? "Edit" : "Set an address"}<//>`}
    <//>
    ${saved.last_delivery && outcome(saved.last_delivery)}
    <${Card}>
      ${
        saved.origin
          ? html`<p><code>${saved.origin}</code> is told when a run fails, when one is ${span(saved.lag_seconds)} behind, and when that has caught up.</p>`
          : html`<p class="empty">Nobody is told when a run fails or lags.</p>`
      }
    <//>`,
  );
}
