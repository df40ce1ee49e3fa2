// Making, listing and revoking tokens.
import { request, session } from "./api.js";
import { ask } from "./dialog.js";
import { when } from "./format.js";
import { loaded, useLoad } from "./loading.js";
import { html } from "./vendor.js";
import { Button, Card, Field, Header, Table } from "./widgets.js";

const ROLES = [
  ["read", "read: sees no rows and no secrets"],
  ["write", "write: edits and runs pipelines"],
  ["admin", "admin: also manages tokens"],
];

async function create() {
  /** @type {Tenant[]} */
  const tenants = await request("GET", "tenants");
  const everything = session.isOperator ? [["", "the whole server, for an admin"]] : [];
  const body = html`
    <${Field} label="Name" name="name" required hint="Versions, runs and the audit log show this name." />
    <${Field} label="Role" name="role" choices=${ROLES} />
    <${Field} label="For" name="tenant" initial=${session.tenant}
      choices=${[...tenants.map((tenant) => tenant.name), ...everything]} />`;
  let secret = "";
  async function act(/** @type {Record<string, string>} */ { name, role, tenant }) {
    const token = { name: name.trim(), role, tenant: tenant || null };
    secret = (await request("POST", "tokens", token)).token;
  }
  if (!(await ask({ title: "New token", body, label: "Create", act }))) return;
  await ask({
    title: "Copy the token now",
    body: html`<p>It is not shown again.</p><code class="secret">${secret}</code>`,
  });
}

/** @param {Token} token */
const revoke = ({ id, name }) =>
  ask({
    title: `Revoke ${name}?`,
    body: html`<p>Whoever uses it is signed out at once. Runs that it has started go on.</p>`,
    label: "Revoke",
    isDangerous: true,
    act: () => request("DELETE", `tokens/${id}`),
  });

export function TokensPage() {
  const tokens = useLoad(() => request("GET", "tokens"));
  const row = (/** @type {Token} */ token) => [
    html`<strong>${token.name}</strong>`,
    html`<code>${token.id}</code>`,
    token.tenant ?? "the whole server",
    token.role,
    when(token.created_at),
    html`<${Button} kind="quiet" act=${() => revoke(token)}>Revoke<//>`,
  ];
  return html`
    <${Header} title="Tokens"><${Button} kind="primary" act=${create}>New token<//><//>
    <${Card}>
      ${loaded(tokens, (all) => html`<${Table} headings=${["Name", "Id", "For", "Role", "Made", "#"]} rows=${all.map(row)} />`)}
    <//>`;
}
