// A browser with the words that the flows use, and the databases whose rows they check.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { setTimeout } from "node:timers/promises";
import { chromium } from "playwright-core";

const run = (program, ...words) => execFileSync(program, words, { encoding: "utf8" }).trim();
const client = (port) => (sql) =>
  run("mysql", "--no-defaults", "-h127.0.0.1", `-P${port}`, "-uroot", "-NBe", sql);
export const source = client(process.env.SOURCE_PORT);
export const target = client(process.env.TARGET_PORT);

export const browser = await chromium.launch({
  executablePath: run(
    "sh",
    "-c",
    "command -v chromium || command -v chromium-browser || command -v google-chrome",
  ),
});

/** What no page may do: throw, open an alert, load from elsewhere, or break its security policy. */
export const faults = [];

export async function until(condition) {
  for (const started = Date.now(); !condition(); await setTimeout(100)) {
    assert.ok(Date.now() - started < 90_000, `gave up waiting for ${condition}`);
  }
}

/** The test that has started this program does that. */
export async function restartServer() {
  process.stdout.write("restart\n");
  await once(process.stdin, "data");
}

const [DESK, PHONE] = [
  { width: 1360, height: 860 },
  { width: 390, height: 800 },
];

/** Somebody with a browser of their own. */
export async function person() {
  const page = await browser.newPage({ viewport: DESK, timezoneId: "Asia/Tokyo" });
  page.setDefaultTimeout(Number(process.env.BROWSER_TIMEOUT ?? 90_000));
  page.on("pageerror", (error) => faults.push(error));
  page.on("dialog", (dialog) =>
    dialog.type() === "beforeunload"
      ? dialog.accept()
      : faults.push(dialog.message()) && dialog.dismiss(),
  );
  page.on(
    "request",
    (request) =>
      request.url().startsWith(process.env.MILLRACE_SERVER) || faults.push(request.url()),
  );
  page.on(
    "console",
    (line) => line.text().includes("Content Security Policy") && faults.push(line.text()),
  );
  await page.goto(process.env.MILLRACE_SERVER);

  const dialog = page.locator("dialog");
  const find = (where, text) => page.locator(where, { hasText: text }).filter({ visible: true });
  const user = {
    page,
    see: (where, text) => find(where, text).first().waitFor(),
    miss: (where, text) => find(where, text).first().waitFor({ state: "detached" }),
    go: (name) => page.getByRole("link", { name, exact: true }).first().click(),
    press: (name, within = page) =>
      within.getByRole("button", { name, exact: true }).first().click(),
    pressIn: (row, name) => user.press(name, find("tr", row)),
    /** Presses a dialog's button, and waits until that dialog has gone. */
    async agree(name) {
      const open = await dialog.elementHandle();
      await user.press(name, dialog);
      await open.waitForElementState("hidden");
    },
    async more(name) {
      await find("summary", "More").click();
      await user.press(name);
    },
    async fill(fields) {
      for (const [label, value] of Object.entries(fields)) {
        const field = page.getByLabel(label, { exact: true }).last();
        const isList = (await field.evaluate((element) => element.tagName)) === "SELECT";
        // Over selected text, Chromium itself would add a style that the security policy refuses.
        if (label === "Pipeline") await field.press("Control+a").then(() => field.press("Delete"));
        await (isList ? field.selectOption(value) : field.fill(value));
      }
    },
    async signIn(token) {
      await user.fill({ Token: token });
      await user.press("Sign in");
    },
    /** Waits until the page shows these figures. */
    async figures(figures) {
      for (const [label, value] of Object.entries(figures)) {
        await user.see("dl > div", new RegExp(`^${label}${Number(value).toLocaleString("en")}$`));
      }
    },
    /** Takes a screenshot on a desk and on a phone, where nothing may stick out. */
    async look(name) {
      assert.equal(await page.locator("main img, main script, main u, td b").count(), 0);
      for (const [size, suffix] of [
        [PHONE, "-phone"],
        [DESK, ""],
      ]) {
        await page.setViewportSize(size);
        await page.screenshot({ path: `target/screenshots/${name}${suffix}.png`, fullPage: true });
        assert.equal(await page.evaluate("document.documentElement.scrollWidth"), size.width, name);
      }
    },
  };
  return user;
}
