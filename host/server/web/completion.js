// Offers and explains a pipeline's keys, from its JSON Schema. A key's section is found by
// indentation, which holds while the text is half written and no YAML.
import { html, render, startCompletion } from "./vendor.js";
import { prose } from "./widgets.js";

/** @typedef {{ schema: Json, connections: Connection[], components: Component[] }} Vocabulary */
/** @typedef {import("@codemirror/state").Text} Text */
/** @typedef {import("@codemirror/autocomplete").Completion} Completion */

/** A line's indentation with its dashes, its key, and what follows the colon. @param {string} text */
function parse(text) {
  const [, margin = "", key = "", value] =
    /^((?: *- +)* *)([^\s:#]*)(?::(?: +|$)(.*))?/.exec(text) ?? [];
  return { column: margin.length, startsItem: margin.includes("-"), key, value };
}

/** The keys that lead to a line's section, and the other keys of that section with their values.
 * @param {Text} doc @param {number} number */
function surroundings(doc, number) {
  const own = parse(doc.line(number).text);
  const [path, siblings] = [/** @type {string[]} */ ([]), new Map()];
  const note = (/** @type {ReturnType<typeof parse>} */ { key, value }) =>
    siblings.set(key, value?.replace(/\s+#.*|["']/g, "").trim());
  let [column, isInItem] = [own.column, !own.startsItem];
  for (let above = number - 1; above > 0; above--) {
    const line = parse(doc.line(above).text);
    if (!line.key || line.column > column) continue;
    if (line.column < column) {
      path.unshift(line.key);
      [column, isInItem] = [line.column, false];
    } else if (isInItem) {
      note(line);
      isInItem = !line.startsItem;
    }
  }
  for (let below = number + 1; below <= doc.lines; below++) {
    const line = parse(doc.line(below).text);
    if (!line.key || line.column > own.column) continue;
    if (line.column < own.column || line.startsItem) break;
    note(line);
  }
  return { path, siblings };
}

/** A schema with all that it refers to or allows, for a sink of the type `type`.
 * @param {Json} node @param {Json} root @param {string} type @returns {Json[]} */
function variants(node, root, type) {
  if (typeof node !== "object") return [];
  const isOfType = node.if && new RegExp(node.if.properties.type.pattern).test(type);
  const referred = root.definitions[node.$ref?.split("/").at(-1)];
  const nested = [
    referred,
    node.items,
    isOfType && node.then,
    ...(node.anyOf ?? []),
    ...(node.allOf ?? []),
  ];
  return [node, ...nested.flatMap((inner) => variants(inner, root, type))];
}

/** The keys that a line may have, with their schemas. One that ends in a dot starts a family.
 * @param {Text} doc @param {number} number @param {Vocabulary} vocabulary */
function keysAt(doc, number, { schema, connections }) {
  const { path, siblings } = surroundings(doc, number);
  const saved = connections.find(({ name }) => name === siblings.get("connection"));
  const type = siblings.get("type") ?? saved?.type ?? "";
  const sections = path.reduce(
    (sections, key) =>
      sections.flatMap((section) => variants(section.properties?.[key], schema, type)),
    [schema],
  );
  const entries = sections.flatMap((section) =>
    Object.entries({ ...section.properties, ...section.patternProperties }),
  );
  const described = entries.filter(([, property]) => typeof property === "object");
  return {
    siblings,
    keys: new Map(described.map(([key, property]) => [key.replace(/[\\^]/g, ""), property])),
  };
}

/** @param {Json} property */
function describe({ description, default: usual }) {
  const dom = document.createElement("div");
  render(
    html`${prose(description + (usual === undefined ? "" : ` The default is \`${usual}\`.`))}`,
    dom,
  );
  return dom;
}

/** @param {string} key @param {Json} property @param {Vocabulary} vocabulary @returns {string[]} */
function valuesOf(key, property, { connections, components }) {
  if (key === "component") return components.map(({ name }) => name);
  if (key === "connection")
    return connections.filter(({ type }) => type !== "variables").map(({ name }) => name);
  return property.type?.[0] === "boolean" ? ["true", "false"] : (property.examples ?? []);
}

/** @param {import("@codemirror/autocomplete").CompletionContext} context @param {Vocabulary} vocabulary */
export function complete({ state, pos, explicit }, vocabulary) {
  const line = state.doc.lineAt(pos);
  const { column, key, value } = parse(line.text.slice(0, pos - line.from));
  const { keys, siblings } = keysAt(state.doc, line.number, vocabulary);
  if (value !== undefined) {
    // Directly after the colon, Enter is for the next line.
    if (!keys.has(key) || (!value && state.sliceDoc(pos - 1, pos) === ":")) return null;
    const options = valuesOf(key, keys.get(key), vocabulary).map((label) => ({ label }));
    return options.some(({ label }) => label === value)
      ? null
      : { from: pos - value.length, options };
  }
  if (line.from + column + key.length !== pos || (!key && !explicit)) return null;
  const hasColon = parse(line.text).value !== undefined;
  /** @type {Completion[]} */
  const options = [...keys]
    .filter(([name]) => !siblings.has(name))
    .map(([name, property]) => ({
      label: name,
      info: () => describe(property),
      apply(view, _, from) {
        const insert = hasColon || name.endsWith(".") ? name : `${name}: `;
        const to = from + parse(view.state.doc.lineAt(from).text).key.length;
        view.dispatch({
          changes: { from, to, insert },
          selection: { anchor: from + insert.length },
        });
        if (insert !== name) startCompletion(view);
      },
    }));
  return { from: pos - key.length, options };
}

/** The tooltip of the key at `place`. @param {Text} doc @param {number} place @param {Vocabulary} vocabulary */
export function explain(doc, place, vocabulary) {
  const line = doc.lineAt(place);
  const { column, key } = parse(line.text);
  const [pos, { keys }] = [line.from + column, keysAt(doc, line.number, vocabulary)];
  const property =
    keys.get(key) ?? [...keys].find(([name]) => name.endsWith(".") && key.startsWith(name))?.[1];
  if (!property || place < pos || place > pos + key.length) return null;
  return { pos, end: pos + key.length, above: true, create: () => ({ dom: describe(property) }) };
}
