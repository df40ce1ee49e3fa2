// Saving and listing connections.

import { api, request, session } from "./api.js";
import { button, card, field, fill, header, html, table } from "./dom.js";

/** @typedef {{ name: string, is_secret: boolean, default: string | null }} Key */

export async function connectionsPage() {
  const [outlet, list, inputs] = [html("div"), html("div"), html("div", { class: "fields" })];

  /** @type {{ type: string, keys: Key[] }[]} */
  const types = await request("GET", "connection-types");

  async function update() {
    const rows = (await api("GET", ["connections"])).map(
      (/** @type {any} */ { name, type, settings, secrets }) => [
        html("strong", {}, name),
        type,
        Object.entries(settings).map(([key, value]) =>
          html("code", { class: "chip" }, `${key}: ${value.slice(0, 60)}`),
        ),
        secrets.join(", ") || "–",
        session.mayWrite &&
          button(
            "Delete",
            outlet,
            () => confirm(`Delete ${name}?`) && api("DELETE", ["connections", name]).then(update),
            "quiet",
          ),
      ],
    );
    fill(list, table(["Name", "Type", "Settings", "Secrets", "#"], rows, "No connections yet."));
  }

  const name = html("input");
  const type = html(
    "select",
    {},
    types.map((kind) => html("option", {}, kind.type)),
  );
  const input = (/** @type {Key} */ key) =>
    html("input", {
      name: key.name,
      type: key.is_secret ? "password" : "text",
      placeholder: key.default ?? "",
      autocomplete: "off",
    });
  const reset = () =>
    fill(
      inputs,
      field("Name", name),
      field("Type", type),
      types[type.selectedIndex].keys.map((key) => field(key.name, input(key))),
    );
  type.onchange = reset;
  reset();

  async function save() {
    if (!name.value) throw { message: "the connection needs a name" };
    const given = [...inputs.querySelectorAll("input")].filter(
      (field) => field.name && field.value,
    );
    const settings = Object.fromEntries(given.map((field) => [field.name, field.value]));
    await api("PUT", ["connections", name.value], { type: type.value, settings });
    reset();
    await update();
  }

  await update();
  const hint = html(
    "p",
    { class: "note" },
    "Secrets are encrypted, and never shown again. A connection of the same name is replaced whole.",
  );
  const form = card("Save a connection", inputs, hint, button("Save", outlet, save, "primary"));
  return html("div", {}, header("Connections"), outlet, card(null, list), session.mayWrite && form);
}
