// Signing in, the frame, and which page an address shows.
import { SIGN_IN, request, server, session } from "./api.js";
import { AuditPage } from "./audit.js";
import { ComponentPage } from "./component.js";
import { ComponentsPage } from "./components.js";
import { ConnectionsPage } from "./connections.js";
import { FilesPage } from "./files.js";
import { LIVE, loaded, useLoad } from "./loading.js";
import { mayLeave, useAddress } from "./navigation.js";
import { NotificationsPage } from "./notifications.js";
import { PipelinePage } from "./pipeline.js";
import { PipelinesPage } from "./pipelines.js";
import { RunPage } from "./run.js";
import { RunsPage } from "./runs.js";
import { QuotasPage, TenantsPage } from "./tenants.js";
import { TokensPage } from "./tokens.js";
import { html, render, useEffect, useLayoutEffect, useState } from "./vendor.js";
import { Button, Field, Notice, actions, fieldsOf, typed } from "./widgets.js";

const TENANT = "millrace.tenant";

const inTenant = () => session.tenant !== "";

/** Each with its list, the page of one subject, and who gets it.
 * @type {Record<string, { list: Json, one?: Json, isOffered: () => boolean }>} */
const PAGES = {
  pipelines: { list: PipelinesPage, one: PipelinePage, isOffered: inTenant },
  runs: { list: RunsPage, one: RunPage, isOffered: inTenant },
  connections: { list: ConnectionsPage, isOffered: inTenant },
  components: { list: ComponentsPage, one: ComponentPage, isOffered: inTenant },
  files: { list: FilesPage, isOffered: inTenant },
  notifications: { list: NotificationsPage, isOffered: inTenant },
  quotas: { list: QuotasPage, isOffered: inTenant },
  tenants: { list: TenantsPage, isOffered: () => session.isOperator },
  tokens: { list: TokensPage, isOffered: () => session.isAdmin },
  audit: { list: AuditPage, isOffered: () => session.isAdmin },
};

const Brand = () => html`<div class="brand"><img src="web/icon.svg" alt="" />Millrace</div>`;

function App() {
  const [secret, setSecret] = useState(localStorage.getItem(SIGN_IN));
  const [problem, setProblem] = useState(/** @type {Problem | null} */ (null));
  /** @param {string | null} secret @param {Problem | null} [reason] */
  function change(secret, reason = null) {
    if (secret) localStorage.setItem(SIGN_IN, secret);
    else localStorage.removeItem(SIGN_IN);
    document.querySelectorAll("dialog").forEach((dialog) => dialog.close());
    setSecret(secret);
    setProblem(reason);
  }
  useLayoutEffect(() => {
    const message = "your sign-in has ended, or its token has been revoked";
    server.addEventListener("refused", () => change(null, { message }));
    // Another tab has signed in or out.
    addEventListener("storage", ({ key, newValue }) => key === SIGN_IN && change(newValue));
  }, []);
  async function signIn(/** @type {Event & { currentTarget: HTMLFormElement }} */ event) {
    event.preventDefault();
    await request("POST", "sign-in", undefined, fieldsOf(event.currentTarget).token.trim()).then(
      ({ secret }) => change(secret),
      (problem) => setProblem(problem.status === 401 ? { message: problem.message } : problem),
    );
  }
  async function signOut() {
    if (!(await mayLeave())) return;
    await request("DELETE", "sign-in").finally(() => change(null));
  }
  if (secret) return html`<${SignedIn} key=${secret} signOut=${signOut} />`;
  return html`
    <form class="card sign-in" onSubmit=${signIn}>
      <${Brand} />
      <${Field} label="Token" name="token" type="password" required autofocus pattern=${"\\s*[!-~]+\\s*"}
        hint="A new server prints its admin token when it starts." />
      ${problem && html`<${Notice} problem=${problem} />`}
      <button class="primary">Sign in</button>
    </form>`;
}

/** Asks the server each second, so that a revoked token ends even a page on which nothing moves.
 * @param {{ signOut: () => void }} props */
function SignedIn({ signOut }) {
  const token = useLoad(() => request("GET", "whoami"));
  const tenants = useLoad(() => request("GET", "tenants"), [], LIVE);
  if (token.data && tenants.data) {
    return html`<${Frame} token=${token.data} tenants=${tenants.data} signOut=${signOut} />`;
  }
  return html`<main>${loaded({ problem: token.problem ?? tenants.problem }, () => null)}</main>`;
}

/** @param {{ token: Token, tenants: Tenant[], signOut: () => void }} props */
function Frame({ token, tenants, signOut }) {
  const [chosen, setChosen] = useState(localStorage.getItem(TENANT));
  const [isMenuOpen, setMenuOpen] = useState(false);
  const [wanted, subject, tab] = useAddress();
  const names = tenants.map((tenant) => tenant.name);
  session.tenant = names.find((name) => name === chosen) ?? names[0] ?? "";
  session.mayWrite = token.role !== "read";
  session.isAdmin = token.role === "admin";
  session.isOperator = token.tenant === null;
  // A tenant that is made later must not take this one's place.
  useEffect(() => setChosen(session.tenant), [session.tenant]);

  async function choose(/** @type {string} */ name) {
    if (!(await mayLeave())) return;
    localStorage.setItem(TENANT, name);
    location.hash = page;
    setChosen(name);
  }
  const offered = Object.keys(PAGES).filter((name) => PAGES[name].isOffered());
  const page = offered.includes(wanted) ? wanted : offered[0];
  const Page = (page === wanted && subject !== undefined && PAGES[page].one) || PAGES[page].list;
  useEffect(() => void (wanted || (location.hash = page)), [wanted]);
  const link = (/** @type {string} */ name) =>
    html`<a href="#${name}" aria-current=${name === page ? "page" : undefined}
      onClick=${() => setMenuOpen(false)}>${name[0].toUpperCase() + name.slice(1)}</a>`;
  return html`
    <nav class=${isMenuOpen ? "open" : ""}>
      <${Brand} />
      <button class="menu" aria-expanded=${isMenuOpen} onClick=${() => setMenuOpen(!isMenuOpen)}>Menu</button>
      <div class="links">${offered.map(link)}</div>
      <footer>
        ${inTenant() && html`<${Field} label="Tenant" choices=${names} value=${session.tenant} onChange=${typed(choose)} />`}
        <small>${token.name} · ${session.isOperator ? "server admin" : token.role}</small>
        <${Button} act=${signOut}>Sign out<//>
      </footer>
    </nav>
    <main key=${[session.tenant, page, subject].join()}>
      <${Page} subject=${subject} tab=${tab} />
      <${Failure} />
    </main>`;
}

/** Why the last button has failed. */
function Failure() {
  const [problem, setProblem] = useState(/** @type {Problem | null} */ (null));
  useEffect(() => {
    const show = (/** @type {Event} */ event) =>
      setProblem(/** @type {CustomEvent} */ (event).detail);
    actions.addEventListener("problem", show);
    return () => actions.removeEventListener("problem", show);
  }, []);
  const dismiss = html`<button onClick=${() => setProblem(null)}>Dismiss</button>`;
  return problem && html`<div class="toast"><${Notice} problem=${problem}>${dismiss}<//></div>`;
}

render(html`<${App} />`, document.body);
