// The list of connections.
import { api, get, request, session } from "./api.js";
import { ConnectionForm, Trial, requestOf } from "./connection_form.js";
import { ask } from "./dialog.js";
import { loaded, useLoad } from "./loading.js";
import { html } from "./vendor.js";
import { Button, Card, Header, Table } from "./widgets.js";

/** @param {Connection} [saved] */
async function edit(saved) {
  const types = await request("GET", "connection-types");
  return ask({
    title: saved ? `Edit ${saved.name}` : "New connection",
    body: html`<${ConnectionForm} saved=${saved} types=${types} />`,
    label: "Save",
    act: (fields) => api("PUT", ["connections", fields.name.trim()], requestOf(fields, saved)),
  });
}

/** @param {Connection} connection */
function test({ name, type }) {
  const send = (/** @type {Record<string, string>} */ { bucket }) =>
    api("POST", ["connections", name, "test"], { bucket });
  const body = html`<${Trial} type=${type} send=${send} startsAtOnce=${type !== "s3"} />`;
  return ask({ title: `Test of ${name}`, body });
}

/** @param {Connection} connection */
async function remove({ name }) {
  /** @type {string[]} */
  const dependents = await get(["connections", name, "dependents"]);
  const body = dependents.length
    ? html`<p>These pipelines use it. They could not start any more, and a run of theirs would fail at its next restart:</p>
        <ul>${dependents.map((pipeline) => html`<li>${pipeline}</li>`)}</ul>`
    : html`<p>No pipeline uses it.</p>`;
  return ask({
    title: `Delete ${name}?`,
    body: html`${body}<p>Its secrets are discarded.</p>`,
    label: "Delete",
    isDangerous: true,
    act: () => api("DELETE", ["connections", name]),
  });
}

export function ConnectionsPage() {
  const connections = useLoad(() => get(["connections"]));
  const chip = (/** @type {string} */ text) => html`<code class="chip">${text.slice(0, 80)}</code>`;
  const row = (/** @type {Connection} */ connection) => [
    html`<strong>${connection.name}</strong>`,
    connection.type,
    Object.entries(connection.settings).map(([key, value]) => chip(`${key}: ${value}`)),
    connection.secrets.map(chip),
    session.mayWrite &&
      html`
      ${connection.type !== "variables" && html`<${Button} kind="quiet" act=${() => test(connection)}>Test<//>`}
      <${Button} kind="quiet" act=${() => edit(connection)}>Edit<//>
      <${Button} kind="quiet" act=${() => remove(connection)}>Delete<//>`,
  ];
  return html`
    <${Header} title="Connections" note="Secrets are encrypted, and never shown again.">
      ${session.mayWrite && html`<${Button} kind="primary" act=${() => edit()}>New connection<//>`}
    <//>
    <${Card}>
      ${loaded(
        connections,
        (all) => html`
        <${Table} headings=${["Name", "Type", "Settings", "Secrets", "#"]} rows=${all.map(row)}
          empty="No connections yet. One holds a server's address and password, or variables such as a mask's key." />`,
      )}
    <//>`;
}
