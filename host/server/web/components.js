// Uploading and listing components.

import { api, session } from "./api.js";
import { badge, button, card, count, fill, header, html, notice, table, when } from "./dom.js";

export async function componentsPage() {
  const [outlet, list] = [html("div"), html("div")];

  /** @param {any} component @returns {any[][]} */
  const rows = ({ name, versions }) =>
    versions
      .toReversed()
      .map((/** @type {any} */ version, /** @type {number} */ age) => [
        [html("code", {}, version.reference), age === 0 && badge("latest")],
        version.world,
        html(
          "details",
          {},
          html(
            "summary",
            {},
            Object.keys(version.config_schema?.properties ?? {}).join(", ") || "schema",
          ),
          html("pre", {}, JSON.stringify(version.config_schema, null, 2)),
        ),
        `${count(version.size / 1024)} KB`,
        when(version.uploaded_at),
        age === 0 &&
          session.mayWrite &&
          button(
            "Delete",
            outlet,
            () =>
              confirm(`Delete every version of ${name}?`) &&
              api("DELETE", ["components", name]).then(update),
            "quiet",
          ),
      ]);

  async function update() {
    const components = await api("GET", ["components"]);
    fill(
      list,
      table(
        ["Reference", "World", "Config", "#Size", "Uploaded", "#"],
        components.flatMap(rows),
        "No components yet.",
      ),
    );
  }

  /** @param {File[]} files */
  async function upload(files) {
    try {
      for (const file of files) {
        fill(outlet, html("p", { class: "note" }, `Validating ${file.name}…`));
        await api("PUT", ["components", file.name], file);
        await update();
      }
      fill(outlet);
    } catch (problem) {
      fill(outlet, notice(problem));
    }
  }

  const picker = html("input", { type: "file", accept: ".wasm", multiple: true });
  picker.onchange = () => upload([...(picker.files ?? [])]).then(() => (picker.value = ""));
  const zone = html(
    "label",
    { class: "drop" },
    picker,
    html("strong", {}, "Drop a .wasm component here, or choose one"),
    html("span", {}, "A pipeline uses it as component: NAME, or NAME@VERSION to keep one version."),
  );
  zone.ondragover =
    zone.ondragleave =
    zone.ondrop =
      (event) => {
        event.preventDefault();
        zone.classList.toggle("over", event.type === "dragover");
        if (event.type === "drop") upload([...(event.dataTransfer?.files ?? [])]);
      };
  await update();
  return html("div", {}, header("Components"), session.mayWrite && zone, outlet, card(null, list));
}
