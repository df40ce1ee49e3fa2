// The audit logs of the tenant and of the server.
import { get, query, request, session } from "./api.js";
import { when } from "./format.js";
import { loaded, usePages } from "./loading.js";
import { html, useState } from "./vendor.js";
import { Card, Field, Header, Pager, Table, typed } from "./widgets.js";

export function AuditPage() {
  const [scope, setScope] = useState(session.tenant);
  const { page, pager } = usePages(
    (page) => (scope ? get(["audit"], page) : request("GET", `audit${query(page)}`)),
    [scope],
  );
  const row = (/** @type {Record<string, string>} */ { time, actor, action, subject }) => [
    html`<time>${when(time)}</time>`,
    actor,
    html`<code>${action}</code>`,
    html`<span class="wrap">${subject}</span>`,
  ];
  const scopes = [...(session.tenant ? [session.tenant] : []), ["", "the server"]];
  const tools =
    session.isOperator &&
    html`<${Field} label="Of" choices=${scopes} value=${scope} onChange=${typed(setScope)} />`;
  return html`
    <${Header} title="Audit log" />
    <${Card} tools=${tools}>
      ${loaded(
        page,
        (entries) => html`
        <${Table} headings=${["Time", "By", "Action", "Subject"]} rows=${entries.map(row)} empty="Nothing has changed yet." />
        <${Pager} ...${pager} />`,
      )}
    <//>`;
}
