// Uses the web page as a tenant does. `./dev browser` gives it a server, and leaves its
// screenshots in target/screenshots.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { chromium } from "playwright-core";

const MARKUP = "web.<img src=x onerror=alert(1)>";
const PIPELINE = `source:
  connection: store
  tables: web.\\.*   # all of them
  scan.rate-limit: 1500
  scan.snapshot.lock-timeout: 2min
transform:
  - source-table: web.orders
    component: mask
    config: { columns: [email], key: k }
  - source-table: web.<\\.*
    filter: 1 / (id - 1) > 0
route:
  - source-table: web.orders
    sink-table: dw.orders
sink:
  type: sqlite
  path: out.db
pipeline:
  on-error: dead-letter
  parallelism: 1
`;

const executablePath = execFileSync(
  "sh",
  ["-c", "command -v chromium || command -v chromium-browser || command -v google-chrome"],
  { encoding: "utf8" },
).trim();
const browser = await chromium.launch({ executablePath });
const page = await browser.newPage({ viewport: { width: 1360, height: 860 } });
page.setDefaultTimeout(90_000);
const faults = [];
page.on("pageerror", (error) => faults.push(error));
page.on("dialog", (dialog) => faults.push(dialog.message()) && dialog.dismiss());
page.on(
  "request",
  (request) => request.url().startsWith(process.env.MILLRACE_SERVER) || faults.push(request.url()),
);
page.on(
  "console",
  (line) => line.text().includes("Content Security Policy") && faults.push(line.text()),
);

const press = (name, role = "button") => page.getByRole(role, { name, exact: true }).click();
const see = (where, text) => page.locator(where, { hasText: text }).first().waitFor();
async function look(name) {
  await page.screenshot({ path: `target/screenshots/${name}.png`, fullPage: true });
  assert.equal(await page.locator("main img, main script, main u, td b").count(), 0);
}

try {
  await page.goto(process.env.MILLRACE_SERVER);
  await page.getByLabel("Token").fill("wrong");
  await press("Sign in");
  await see("[role=alert]", "wrong or revoked");
  await look("sign-in");
  await page.getByLabel("Token").fill(process.env.MILLRACE_TOKEN);
  await press("Sign in");

  await press("Components", "link");
  await page.locator("input[type=file]").setInputFiles("target/guests/mask.wasm");
  await see("td", /mask@[0-9a-f]{12}/);
  const dropped = await page.evaluateHandle(`{
    const transfer = new DataTransfer();
    transfer.items.add(new File(["junk"], "junk.wasm"));
    transfer;
  }`);
  await page.dispatchEvent(".drop", "drop", { dataTransfer: dropped });
  await see("[role=alert]", "junk is not a WebAssembly file");
  await look("components");

  await press("Connections", "link");
  await page.getByLabel("Type").selectOption("kafka");
  await page.getByLabel("properties.bootstrap.servers").waitFor();
  await page.getByLabel("Type").selectOption("mysql");
  for (const [label, value] of Object.entries({
    Name: "store",
    hostname: "127.0.0.1",
    port: process.env.SOURCE_PORT,
    username: "root",
  })) {
    await page.getByLabel(label, { exact: true }).fill(value);
  }
  await press("Save");
  await see("td", "store");
  await look("connections");

  await press("Pipelines", "link");
  await press("New pipeline", "link");
  await page.getByLabel("Name", { exact: true }).fill("shop-to-dw");
  await page.getByLabel("Pipeline").fill(PIPELINE.replace("parallelism", "paralelism"));
  await see(".lines > .wrong:nth-child(20)", "unknown key `paralelism`");
  await look("error");
  await page.getByLabel("Pipeline").fill(PIPELINE);
  await press("Plan");
  await see(".graph .component", "mask");
  await see("td", "2027-01-31");
  await look("plan");
  await page.locator(".graph .target", { hasText: MARKUP }).click();
  await see("td", "<u>fine</u>");
  await see("td", "<i>note</i>");
  await look("plan-markup");

  await press("Run");
  await see("dl > :nth-child(2)", "6,001");
  await see(".log", MARKUP);
  await see("td", "<script>alert(2)</script>");
  await page.locator(".chart").nth(1).waitFor();
  await look("run");
  await press("Cancel");
  await see("h1", "canceled");
  await page.emulateMedia({ colorScheme: "dark" });
  await press("Runs", "link");
  await see("tr", /shop-to-dw.*canceled.*6,001/);
  await look("runs");
  assert.deepEqual(faults, []);
} catch (failure) {
  await page.screenshot({ path: "target/screenshots/failure.png", fullPage: true });
  throw new AggregateError([failure, ...faults], failure.message, { cause: failure });
} finally {
  await browser.close();
}
