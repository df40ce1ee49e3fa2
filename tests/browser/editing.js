// Writing, planning and saving a pipeline, beside somebody who edits it too.
import assert from "node:assert/strict";
import { target } from "./page.js";

export const MARKUP = "<img src=x onerror=alert(1)>";

/** It rejects the 30 rows that have no parts. */
export const pipeline = (rule = "") => `source:
  connection: store
  tables: web.\\.*   # all of them
  scan.snapshot.lock-timeout: 2min

transform:
  - source-table: web.<\\.*
    filter: 1 / parts > 0
${rule}
sink:
  connection: warehouse

pipeline:
  on-error: dead-letter
`;

export const MASK = `  - source-table: web.orders
    component: mask
    config: { columns: [email], key: "\${MASK_KEY}" }
`;

export async function editing(user, colleague) {
  const { keyboard } = user.page;
  await user.go("Pipelines");
  await user.go("New pipeline");
  await user.fill({ Name: "shop", Pipeline: `${pipeline()}  paralelism: 1` });
  await user.see("[role=alert]", "Line 15: unknown key paralelism");
  await user.see(".cm-lintRange-error", "paralelism");
  await user.look("error");

  // The keys of a sink are those of its connection's type.
  await user.fill({ Pipeline: "sink:\n  connection: warehouse" });
  await keyboard.type("\ntarget-t", { delay: 30 });
  await user.see(".cm-completionInfo", "own triggers");
  await user.page.screenshot({ path: "target/screenshots/completion.png" });
  await user.page.getByRole("option", { name: "target-triggers" }).click();
  await user.page.getByRole("option", { name: "fire" }).click();
  await user.see(".cm-line", /^ {2}target-triggers: fire$/);
  await user.fill({ Pipeline: pipeline(MASK) });
  await user.page.getByText("on-error", { exact: true }).hover();
  await user.see(".cm-tooltip", "sets the row aside");

  await user.press("Plan");
  await user.see(".graph .component", "mask");
  await user.see(".grid td", "<u>fine</u>");
  await user.page.locator(".graph .target", { hasText: "web.orders" }).click();
  await user.see("tr", /^currencyCHAR\(3\)/);
  await user.see(".grid td", "2027-01-31");
  await user.look("plan");
  assert.equal(target("SHOW DATABASES LIKE 'web'"), "");
  await user.fill({ Pipeline: pipeline() });
  await user.miss(".graph");

  await user.go("Runs");
  await user.see("dialog", "Discard your changes?");
  await user.agree("Back");
  await user.press("Save");
  await user.see("header", "version 1, saved by ingest");

  await colleague.go("Pipelines");
  await colleague.go("shop");
  await colleague.fill({ Pipeline: `${pipeline()}  parallelism: 2\n` });
  await user.fill({ Pipeline: `${pipeline()}  restart-attempts: 3\n` });
  await colleague.press("Save");
  await user.see("header", "version 2, saved by admin");
  await user.page.reload();
  await user.press("Save");
  await user.see("dialog del", "parallelism: 2");
  await user.look("conflict");
  await user.agree("Replace their version");
  await colleague.see(".cm-line", "restart-attempts: 3");
  await user.go("Versions");
  await user.see(".card", /Version 2.*admin.*parallelism: 2/);
  await user.look("versions");

  await user.go("Connections");
  await user.pressIn("warehouse", "Delete");
  await user.see("dialog li", "shop");
  await user.agree("Back");
}
