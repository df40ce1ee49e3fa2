// Requests to the server. The token stays in this tab.

export const session = { tenant: "", mayWrite: false };

/** Throws the server's error. @param {string} method @param {string} path @param {object} [body] @returns {Promise<any>} */
export async function request(method, path, body) {
  const response = await fetch(`v1/${path}`, {
    method,
    headers: { authorization: `Bearer ${sessionStorage.getItem("token")}` },
    body: body instanceof Blob ? body : JSON.stringify(body),
  }).catch(() => {
    throw { message: "the server does not answer" };
  });
  const answer = await response.json().catch(() => null);
  if (!response.ok)
    throw answer?.error ?? { message: `the server has answered ${response.status}` };
  return answer;
}

/** A request within the tenant. @param {string} method @param {string[]} parts @param {object} [body] */
export function api(method, parts, body) {
  return request(
    method,
    ["tenants", session.tenant, ...parts].map(encodeURIComponent).join("/"),
    body,
  );
}
