// Running a pipeline. What the page says is checked against the target's rows.
import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { setTimeout } from "node:timers/promises";
import { MARKUP, MASK, pipeline } from "./editing.js";
import { restartServer, source, target, until } from "./page.js";

const ODD = `web.\`${MARKUP}\``;
const rows = (table, condition = "TRUE") =>
  Number(target(`SELECT COUNT(*) FROM ${table} WHERE ${condition}`));

async function open(user, name = "shop") {
  await user.go("Pipelines");
  await user.go(name);
}

export async function operating(user, admin) {
  for (const flow of [streaming, rejectedRows, reloading, verifying, waiting, scheduling]) {
    await open(user);
    await flow(user, admin);
  }
  await user.page.emulateMedia({ colorScheme: "dark" });
  await user.go("Pipelines");
  await user.see("tr", /shop.*canceled/);
  await user.look("pipelines");
  await user.go("Runs");
  await user.see("tr", /shop.*repair/);
  await user.look("runs");
  await user.fill({ Action: "retry", State: "failed" });
  await user.miss("tr", "repair");
  await user.see("tr", /retry.*failed/);
  await user.go("Quotas");
  await user.see("tr", /Disk in MB.*500/);
  await user.look("quotas");
}

async function streaming(user) {
  await user.press("Run");
  await user.figures({ "Rows read": 6031, "Rows written": 6001, Rejected: 30 });
  await user.see("td", "follows the log");
  assert.equal(rows("web.orders") + rows(ODD), 6001);
  await user.see("td", "<script>alert(2)</script>");
  await user.see(".chart");
  await user.look("run");

  // A killed server may forget the counts of its last two seconds, so these must be older.
  await setTimeout(4000);
  await restartServer();
  source("UPDATE web.orders SET amount = 0 WHERE id = 1");
  await user.page.reload();
  await user.figures({ "Rows written": 6002, Rejected: 30 });
  await until(() => rows("web.orders", "amount = 0") === 1);
}

async function rejectedRows(user) {
  await user.go("Rejected rows");
  await user.see(".pager", "1 to 25 of 30");
  await user.press("Retry all");
  await user.see("h1", "failed");
  await open(user);
  await user.go("Rejected rows");
  await user.press("Next");
  await user.see(".pager", "26 to 30 of 30");
  source(`UPDATE ${ODD} SET parts = 1 WHERE id < 30`);
  await user.miss(".pager");
  await user.see("tr", "id: 30");
  assert.equal(rows(ODD), 30);
  await user.look("rejected");
  source(`DELETE FROM ${ODD} WHERE id = 30`);
  await user.see(".empty", "No rejected row is waiting");
}

async function reloading(user) {
  await user.fill({ Pipeline: pipeline(MASK) });
  await user.press("Save");
  await user.see("[role=status]", /Saved, but not running: version 4.*goes on with version 3/);
  await user.look("pending");
  assert.equal(rows("web.orders", "email LIKE '%@%'"), 6000);
  await user.press("Reload…");
  await user.fill({ "Old values that a changed rule hides": "purge" });
  await user.agree("Reload");
  await user.see("header", "the run has version 4");
  await user.miss("[role=status]", "not running");
  await until(() => rows("web.orders", "email LIKE '%@%'") === 0);
  await user.more("Backfill…");
  await user.fill({ "Source tables": "web.orders" });
  await user.agree("Backfill");
  await user.see("[role=status]", "Backfilled web.orders");
}

async function verifying(user) {
  target("UPDATE web.orders SET amount = 1 WHERE id = 7; DELETE FROM web.orders WHERE id = 8");
  await user.press("Verify");
  await user.figures({ Equal: 6028, Missing: 1, Differing: 1 });
  await user.see("tr", /differing.*7.*amount is 1\.75 at the source, and 1\.00 here/);
  await user.look("verify");
  await user.press("Repair…");
  await user.agree("Repair");
  await user.figures({ Repaired: 2 });
  assert.equal(
    target("SELECT SUM(amount) FROM web.orders"),
    source("SELECT SUM(amount) FROM web.orders"),
  );

  await open(user);
  await user.press("Pause");
  await user.see("h1", "paused");
  source("UPDATE web.orders SET currency = 'JPY' WHERE id <= 590");
  await user.press("Verify");
  await user.figures({ Equal: 6030 - 590, "Not compared": 590 });
  await user.look("verify-behind");
  assert.equal(rows("web.orders", "currency = 'JPY'"), 0);
  await open(user);
  source("ALTER TABLE web.orders ADD note TEXT");
  await user.press("Verify");
  await user.figures({ "Tables skipped": 1 });
  await user.see("td", "Skipped, since");
  await user.look("verify-altered");

  // A run would add the column, so neither the plan nor the preview objects to its lack.
  await open(user);
  await user.press("Plan");
  await user.page.locator(".graph .target", { hasText: "web.orders" }).click();
  await user.see(".grid td", "JPY");
  await user.see("tr", /^currencyCHAR\(3\)/);
  await user.press("Resume");
  await until(() => rows("web.orders", "currency = 'JPY'") === 590);
}

async function waiting(user) {
  await until(() => target("SHOW COLUMNS FROM web.orders LIKE 'note'"));
  const locker = spawn("mysql", [
    "--no-defaults",
    "-h127.0.0.1",
    `-P${process.env.TARGET_PORT}`,
    "-uroot",
  ]);
  try {
    locker.stdin.write("LOCK TABLES web.orders WRITE;\n");
    await until(() => target("SHOW OPEN TABLES FROM web WHERE In_use > 0"));
    source("DELETE FROM web.orders WHERE id = 9");
    await user.go("waiting");
    await user.see("[role=status]", "waiting for the table web.orders in the sink mysql");
    await user.look("waiting");
  } finally {
    locker.stdin.end();
  }
  await user.see("h1", "running");
  await user.press("Cancel…");
  await user.agree("Cancel the run");
  await user.see("h1", "canceled");
  await user.miss("td", "follows the log");
  assert.equal(rows("web.orders"), 5999);
}

async function scheduling(user) {
  await user.go("Pipelines");
  await user.go("New pipeline");
  const text =
    "source: { connection: store, tables: web.orders }\nsink: { type: sqlite, path: out.db }\npipeline: { execution.runtime-mode: BATCH }";
  await user.fill({ Name: "nightly", Pipeline: text });
  await user.press("Save and run");
  await user.see("h1", "finished");

  // An error's advice is a button.
  await open(user, "nightly");
  await user.more("Run with options…");
  await user.fill({ To: "binlog.000001:4" });
  await user.agree("Run");
  await user.see("h1", "failed");
  await user.look("advice");
  await user.press("Run with --force…");
  assert.ok(await user.page.getByLabel("--force").isChecked());
  assert.equal(await user.page.getByLabel("To", { exact: true }).inputValue(), "binlog.000001:4");
  await user.look("options");
  await user.agree("Back");

  await open(user, "nightly");
  await user.go("Schedule");
  await user.press("Set a schedule");
  await user.fill({ Cron: "30 2 * * *" });
  await user.agree("Save");
  await user.see(".card", /Next at .* 11:30:00 GMT\+9/);
  await user.press("Pause the schedule");
  await user.miss(".card", "Next at");
  await user.more("Delete…");
  await user.see("dialog li", "Its schedule is discarded");
  await user.agree("Back");
}
