// JSON Schemas as tables of fields and as example values.

import { createElement, createNote } from "./dom.js";

/** Example values by field name, for the fields whose schema has none. */
const EXAMPLE_VALUES = {
  user: "ana",
  friend: "ben",
  source: "ana",
  target: "ben",
  item: "b17",
  reason: "b4",
  domain: "books",
  title: "Dune",
  text: "dune",
  k: 3,
  rank: 1,
  fitted_at: "2024-05-02T03:00:00Z",
  data_range: ["2023-05-01T08:12:00Z", "2024-05-01T23:58:00Z"],
};
/** An example request has these fields, where its schema does, and the required ones. */
const TYPICAL_FIELDS = ["user", "users", "items", "events", "text", "k"];
const TYPE_EXAMPLES = { string: "…", integer: 0, number: 0.5, boolean: false, null: null };
const CONSTRAINT_LABELS = {
  minimum: "at least",
  maximum: "at most",
  maxItems: "maximum length",
  default: "default",
  example: "example",
};

/** Makes every example request name `domain`, as a model with several domains requires. */
export function setExampleDomain(domain) {
  EXAMPLE_VALUES.domain = domain;
  TYPICAL_FIELDS.push("domain");
}

/** Returns the paths of `openapi`, with each `$ref` replaced by its schema. */
export function resolveReferences(openapi, node = openapi.paths) {
  if (Array.isArray(node)) return node.map((child) => resolveReferences(openapi, child));
  if (typeof node !== "object" || node === null) return node;
  const { $ref, ...own } = node;
  const entries = Object.entries({ ...($ref && openapi.components.schemas[$ref.split("/").pop()]), ...own });
  return Object.fromEntries(entries.map(([key, child]) => [key, resolveReferences(openapi, child)]));
}

/** With `isRequest`, an object gets only its required and typical fields. */
export function buildExample(schema, isRequest, name) {
  const [variant] = listVariants(schema);
  const [example] = schema.examples ?? variant.enum ?? [];
  if (example !== undefined) return example;
  if (variant.type === "array")
    return EXAMPLE_VALUES[name] ?? [buildExample(variant.items, isRequest, name?.replace(/s$/, ""))];
  if (variant.type !== "object") return EXAMPLE_VALUES[name] ?? variant.minimum ?? TYPE_EXAMPLES[variant.type];
  const fields = listFields(variant).filter(([field]) => !isRequest || isTypicalField(variant, field));
  return Object.fromEntries(fields.map(([field, child]) => [field, buildExample(child, isRequest, field)]));
}

/** Returns null if `schema` has no named fields. */
export function createFieldTable(schema) {
  const rows = createFieldRows(schema, "");
  const headings = ["Field", "Type", "Description"].map((text) => createElement("th", { scope: "col" }, text));
  const head = createElement("thead", {}, createElement("tr", {}, headings));
  return rows.length ? createElement("table", {}, head, createElement("tbody", {}, rows)) : null;
}

const listVariants = (schema) => schema.anyOf?.flatMap(listVariants).filter(({ type }) => type !== "null") ?? [schema];

const isTypicalField = (schema, name) => TYPICAL_FIELDS.includes(name) || Boolean(schema.required?.includes(name));

/** Returns pairs of a name and a schema, the typical fields first. */
const listFields = (schema) =>
  Object.entries(schema.properties ?? {}).sort(
    ([first], [second]) => isTypicalField(schema, second) - isTypicalField(schema, first),
  );

function createFieldRows(schema, path) {
  return listVariants(schema).flatMap((variant) => {
    if (variant.type === "array") return createFieldRows(variant.items, `${path}[]`);
    return listFields(variant).flatMap(([name, child]) => {
      const childPath = path ? `${path}.${name}` : name;
      return [createFieldRow(childPath, child, variant.required?.includes(name)), ...createFieldRows(child, childPath)];
    });
  });
}

function createFieldRow(path, schema, isRequired) {
  const keywords = { ...listVariants(schema)[0], ...schema, example: schema.examples?.[0] };
  const constraints = Object.entries(CONSTRAINT_LABELS)
    .filter(([keyword]) => keywords[keyword] != null)
    .map(([keyword, label]) => `${label} ${JSON.stringify(keywords[keyword])}`);
  return createElement(
    "tr",
    {},
    createElement("td", {}, createElement("code", {}, path)),
    createElement("td", { class: "note" }, formatType(schema), isRequired && ", required"),
    createElement("td", {}, schema.description, createNote(constraints.join(" · "))),
  );
}

function formatType(schema) {
  const formatVariant = ({ type, items, enum: values }) =>
    values?.map((value) => JSON.stringify(value)).join(" | ") ??
    (items ? `array of ${formatType(items)}` : (type ?? "any"));
  return [...new Set(listVariants(schema).map(formatVariant))].join(" | ");
}
