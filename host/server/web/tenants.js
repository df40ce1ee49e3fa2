// Tenants with their hosts and quotas: all for the server's admin, and its own for a member.
import { get, request } from "./api.js";
import { ask } from "./dialog.js";
import { count, listOf, size } from "./format.js";
import { LIVE, loaded, useLoad } from "./loading.js";
import { html } from "./vendor.js";
import { Button, Card, Field, Header, Table } from "./widgets.js";

const QUOTAS = {
  runs: "Runs at once",
  cpu: "CPU cores",
  memory_mb: "Memory in MB",
  disk_mb: "Disk in MB",
  upload_mb: "One upload in MB",
  requests_per_second: "Requests a second",
};

/** @param {Tenant} tenant */
const hostsOf = ({ allowed_hosts }) =>
  allowed_hosts.length
    ? allowed_hosts.map((host) => html`<code class="chip">${host}</code>`)
    : "none";

/** @param {Tenant | null} tenant @param {Tenant[]} all */
function edit(tenant, all) {
  const quota = (/** @type {string[]} */ [name, label]) =>
    html`<${Field} label=${label} name=${name} type="number" min="0" step=${name === "cpu" ? "any" : 1}
      initial=${tenant?.quotas[name]} placeholder="default" />`;
  const body = html`
    ${!tenant && html`<${Field} label="Name" name="name" required />`}
    <${Field} label="Allowed hosts" name="hosts" rows="3" initial=${tenant?.allowed_hosts.join("\n")}
      placeholder=${"10.1.0.0/16:3306\ndw.example.com"}
      hint="Its pipelines connect nowhere else. Give an address, a network or a name on each line, with or without a port." />
    <div class="fields">${Object.entries(QUOTAS).map(quota)}</div>`;
  function act(/** @type {Record<string, string>} */ fields) {
    const name = tenant?.name ?? fields.name.trim();
    if (!tenant && all.some((known) => known.name === name)) {
      throw { message: `there is a tenant \`${name}\` already` };
    }
    const given = Object.keys(QUOTAS).filter((quota) => fields[quota]);
    return request("PUT", `tenants/${encodeURIComponent(name)}`, {
      allowed_hosts: listOf(fields.hosts, /[\s,]/),
      quotas: Object.fromEntries(given.map((quota) => [quota, Number(fields[quota])])),
    });
  }
  return ask({ title: tenant ? `Edit ${tenant.name}` : "New tenant", body, label: "Save", act });
}

/** @param {Tenant} tenant */
function remove({ name }) {
  const body = html`
    <p>Its tokens, connections, components, pipelines, runs and rejected rows are discarded. So is all that its sinks have written into its folder on the server.</p>
    <${Field} label="Type its name" name="name" required />`;
  function act(/** @type {Record<string, string>} */ fields) {
    if (fields.name.trim() !== name) throw { message: `that is not \`${name}\`` };
    return request("DELETE", `tenants/${name}`);
  }
  return ask({ title: `Delete ${name}?`, body, label: "Delete", isDangerous: true, act });
}

export function TenantsPage() {
  const tenants = useLoad(() => request("GET", "tenants"));
  const row = (/** @type {Tenant} */ tenant) => [
    html`<strong>${tenant.name}</strong>`,
    hostsOf(tenant),
    count(tenant.quotas.runs),
    tenant.quotas.cpu,
    size(tenant.quotas.memory_mb * 2 ** 20),
    size(tenant.quotas.disk_mb * 2 ** 20),
    html`<${Button} kind="quiet" act=${() => edit(tenant, tenants.data)}>Edit<//>
      <${Button} kind="quiet" act=${() => remove(tenant)}>Delete<//>`,
  ];
  return html`
    <${Header} title="Tenants">
      <${Button} kind="primary" act=${() => edit(null, tenants.data ?? [])}>New tenant<//>
    <//>
    <${Card}>
      ${loaded(
        tenants,
        (all) => html`
        <${Table} headings=${["Name", "Allowed hosts", "#Runs", "#Cores", "#Memory", "#Disk", "#"]} rows=${all.map(row)}
          empty="No tenants yet. A tenant is a team with its own pipelines, connections and quotas." />`,
      )}
    <//>`;
}

export function QuotasPage() {
  const loading = useLoad(() => Promise.all([get([]), get(["usage"])]), [], 10 * LIVE);
  /** @param {[Tenant, { memory_bytes: number, disk: Record<string, number> }]} answers */
  function show([tenant, { memory_bytes, disk }]) {
    const { files, state, components, scratch } = disk;
    /** @type {Record<string, number>} */
    const bytes = { memory_mb: memory_bytes, disk_mb: files + state + components + scratch };
    const quotas = Object.entries(QUOTAS).map(([name, label]) => [
      label,
      name in bytes && html`<progress value=${bytes[name] / 2 ** 20} max=${tenant.quotas[name]} />`,
      name in bytes && count(bytes[name] / 2 ** 20),
      tenant.quotas[name].toLocaleString("en"),
    ]);
    const parts = [
      ["Uploads, and what sinks have written, with archives", size(files)],
      ["Rejected rows and jobs' state", size(state)],
      ["Components and their compiled code", size(components)],
      ["Spills", size(scratch)],
    ];
    return html`
      <${Card} title="Allowed hosts">${hostsOf(tenant)}<//>
      <div class="pair">
        <${Card} title="Quotas"><${Table} headings=${["", "", "#In use", "#Quota"]} rows=${quotas} /><//>
        <${Card} title="On disk"><${Table} headings=${["", "#Size"]} rows=${parts} /><//>
      </div>`;
  }
  return html`<${Header} title="Quotas" note="The server's admin sets these." />${loaded(loading, show)}`;
}
