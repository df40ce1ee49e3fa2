// Sets up an empty server and runs it, as a platform team would. `./dev browser` gives it the
// server and two databases, and leaves its screenshots in target/screenshots.
import assert from "node:assert/strict";
import { editing } from "./editing.js";
import { operating } from "./operating.js";
import { browser, faults, person } from "./page.js";
import { secondTenant } from "./second_tenant.js";
import { connections, components, newToken, tenant } from "./setting_up.js";

try {
  const [admin, writer] = [await person(), await person()];
  await tenant(admin);
  await writer.signIn(await newToken(admin, "ingest", "write"));
  await connections(writer);
  await components(writer);
  await editing(writer, admin);
  await operating(writer, admin);

  const reader = await person();
  await reader.signIn(await newToken(admin, "dashboard", "read"));
  await reader.go("shop");
  await reader.see(".cm-line", "connection: store");
  assert.equal(await reader.page.locator("main button").count(), 0);
  await admin.pressIn("dashboard", "Revoke");
  await admin.agree("Revoke");
  await reader.see("[role=alert]", "revoked");
  await reader.miss("main");

  await admin.go("Audit");
  await admin.see("tr", /admin.*token\.revoke.*dashboard/);
  await admin.look("audit");
  await admin.press("Next");
  await admin.see("td", "connection.save");

  await secondTenant(admin);
  await admin.press("Sign out");
  await admin.miss("main");
  await admin.page.reload();
  await admin.see("form.sign-in");
  assert.equal(faults.length, 0);
} catch (failure) {
  for (const [index, context] of browser.contexts().entries()) {
    await context
      .pages()[0]
      .screenshot({ path: `target/screenshots/failure-${index}.png`, fullPage: true });
  }
  throw new AggregateError([failure, ...new Set(faults)], failure.message, { cause: failure });
} finally {
  process.stdin.destroy();
  await browser.close();
}
