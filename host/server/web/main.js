// Signing in, the frame, and which page an address shows.

import { request, session } from "./api.js";
import { componentsPage } from "./components.js";
import { connectionsPage } from "./connections.js";
import { field, fill, html, notice } from "./dom.js";
import { pipelinePage, pipelinesPage } from "./pipelines.js";
import { runPage } from "./run.js";
import { runsPage } from "./runs.js";

/** @type {Record<string, (name: string | undefined) => Promise<HTMLElement>>} */
const PAGES = {
  pipelines: (name) => (name === undefined ? pipelinesPage() : pipelinePage(name)),
  runs: (id) => (id ? runPage(id) : runsPage()),
  components: componentsPage,
  connections: connectionsPage,
};

const brand = () =>
  html("div", { class: "brand" }, html("img", { src: "web/icon.svg", alt: "" }), "Millrace");

/** @param {unknown} [problem] */
function signIn(problem) {
  sessionStorage.removeItem("token");
  onhashchange = null;
  const token = html("input", {
    type: "password",
    required: true,
    autocomplete: "off",
    pattern: "\\s*[!-~]+\\s*",
  });
  const submit = (/** @type {Event} */ event) => {
    event.preventDefault();
    sessionStorage.setItem("token", token.value.trim());
    enter().catch(signIn);
  };
  const parts = [
    brand(),
    field("Token", token),
    !!problem && notice(problem),
    html("button", { class: "primary" }, "Sign in"),
  ];
  fill(document.body, html("form", { class: "card sign-in", onsubmit: submit }, parts));
  token.focus();
}

async function enter() {
  const [token, tenants] = await Promise.all([request("GET", "whoami"), request("GET", "tenants")]);
  /** @type {string[]} */
  const names = tenants.map((/** @type {any} */ tenant) => tenant.name);
  if (names.length === 0)
    throw { message: "the server has no tenant yet", help: "run `millrace tenant create NAME`" };
  session.tenant = names.find((name) => name === sessionStorage.getItem("tenant")) ?? names[0];
  session.mayWrite = token.role !== "read";

  const tenant = html(
    "select",
    {},
    names.map((name) => html("option", { selected: name === session.tenant }, name)),
  );
  tenant.onchange = () => {
    sessionStorage.setItem("tenant", (session.tenant = tenant.value));
    location.hash = "";
    show();
  };
  const links = Object.keys(PAGES).map((page) =>
    html("a", { href: `#${page}` }, page[0].toUpperCase() + page.slice(1)),
  );
  const signOut = html("button", { onclick: () => signIn() }, "Sign out");
  const main = html("main");
  const footer = html(
    "footer",
    {},
    field("Tenant", tenant),
    html("small", {}, `${token.name} · ${token.role}`),
    signOut,
  );
  fill(document.body, html("nav", {}, brand(), links, footer), main);

  let latest = 0;
  async function show() {
    const [page, name] = (location.hash.slice(1) || "pipelines").split("/");
    const turn = ++latest;
    links.forEach((link) => (link.ariaCurrent = link.hash === `#${page}` ? "page" : null));
    const content = await (Object.hasOwn(PAGES, page) ? PAGES[page](name) : pipelinesPage()).catch(
      notice,
    );
    if (turn === latest) fill(main, content);
  }
  onhashchange = show;
  await show();
}

if (sessionStorage.getItem("token")) enter().catch(signIn);
else signIn();
