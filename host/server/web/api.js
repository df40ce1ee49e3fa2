// Requests to the server. The browser keeps the secret of a sign-in, and never the token.

export const SIGN_IN = "millrace.sign-in";

/** Who is signed in, and in which tenant. */
export const session = { tenant: "", mayWrite: false, isAdmin: false, isOperator: false };

/** Says "changed" after a request that may have changed something, and "refused" after a 401. */
export const server = new EventTarget();

/** Throws a {@link Problem}.
 * @param {string} method @param {string} path @param {object} [body] @param {string} [secret]
 * @returns {Promise<Json>} */
export async function request(method, path, body, secret) {
  const bearer = secret ?? localStorage.getItem(SIGN_IN);
  const response = await fetch(`v1/${path}`, {
    method,
    headers: { authorization: `Bearer ${bearer}` },
    body: body instanceof Blob ? body : JSON.stringify(body),
  }).catch(() => {
    throw { message: "the server does not answer" };
  });
  const { ok, status } = response;
  const answer = await response.json().catch(() => null);
  if (status === 401 && bearer === localStorage.getItem(SIGN_IN)) {
    server.dispatchEvent(new Event("refused"));
  }
  if (!ok) throw { message: `the server has answered ${status}`, ...answer?.error, status };
  const isQuestion =
    method === "GET" || (method === "POST" && /\/(check|plan|preview)$/.test(path));
  if (!isQuestion) server.dispatchEvent(new Event("changed"));
  return answer;
}

/** Leaves out what is empty. @param {Record<string, string | number | undefined>} parameters */
export function query(parameters) {
  const given = Object.entries(parameters).filter(([, value]) => value);
  return `?${new URLSearchParams(given.map(([name, value]) => [name, String(value)]))}`;
}

/** @param {string[]} parts */
const inTenant = (parts) => ["tenants", session.tenant, ...parts].map(encodeURIComponent).join("/");

/** A request within the tenant. @param {string} method @param {string[]} parts @param {object} [body] */
export const api = (method, parts, body) => request(method, inTenant(parts), body);

/** @param {string[]} parts @param {Parameters<typeof query>[0]} [parameters] */
export const get = (parts, parameters = {}) => request("GET", inTenant(parts) + query(parameters));

/** @returns {Promise<PipelineStatus[]>} */
export const overview = () => get(["overview"]);
