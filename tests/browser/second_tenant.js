// A second tenant, from its making to its deletion. Its only source never answers.
import { once } from "node:events";
import { createServer } from "node:net";

export async function secondTenant(admin) {
  const silent = createServer((socket) => socket.unref().on("error", () => {})).unref();
  await once(silent.listen(0, "127.0.0.1"), "listening");
  const { port } = silent.address();

  await admin.go("Tenants");
  await admin.press("New tenant");
  await admin.fill({ Name: "beta", "Allowed hosts": `127.0.0.1:${port}` });
  await admin.agree("Save");
  await admin.fill({ Tenant: "beta" });
  await admin.go("Pipelines");
  await admin.see(".empty", "No pipelines");

  await admin.go("New pipeline");
  const source = `{ type: mysql, hostname: 127.0.0.1, port: ${port}, username: u, tables: a.b }`;
  await admin.fill({
    Name: "unheard",
    Pipeline: `source: ${source}\nsink: { type: sqlite, path: out.db }`,
  });
  await admin.page.goBack();
  await admin.see("dialog", "Discard your changes?");
  await admin.agree("Back");
  await admin.press("Save and run");
  await admin.see("[role=status]", "waiting for the source");
  await admin.go("Pipelines");
  await admin.see("tr", /unheard.*waiting/);
  await admin.go("waiting");
  await admin.press("Cancel…");
  await admin.agree("Cancel the run");
  await admin.see("h1", "canceled");

  await admin.go("Tenants");
  await admin.pressIn("beta", "Delete");
  await admin.fill({ "Type its name": "beta" });
  await admin.agree("Delete");
  await admin.miss("tr", "beta");
  await admin.go("Pipelines");
  await admin.see("tr", "shop");
}
