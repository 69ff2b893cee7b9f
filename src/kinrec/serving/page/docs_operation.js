// The documentation of one route: its fields, an example, and for GET a form that sends it.

import { parseJson, sendRequest } from "./api.js";
import { createForm, createLabeledControl, createSubmitButton } from "./controls.js";
import { buildExample, createFieldTable } from "./docs_schemas.js";
import { createElement, createNote } from "./dom.js";
import { createPanel } from "./panel.js";

const JSON_TYPE = "application/json";

export function createOperation({
  id,
  method,
  path,
  description,
  parameters = [],
  requestBody,
  responses,
  needsToken,
}) {
  const bodySchema = requestBody?.content[JSON_TYPE].schema;
  const [status, response] = Object.entries(responses)[0];
  const responseSchema = response.content?.[JSON_TYPE]?.schema;
  const url = buildExampleUrl(path, parameters);
  const command = formatCommand(method, url, bodySchema && buildExample(bodySchema, true), needsToken);
  return createElement(
    "section",
    { id, class: "card operation" },
    createElement("h2", {}, createElement("span", { class: "badge" }, method), ` ${path}`),
    createElement("p", {}, description),
    createCodeBlock(command),
    createPart("Parameters", createFieldTable(buildParameterSchema(parameters))),
    createPart("JSON body", bodySchema && createFieldTable(bodySchema)),
    responseSchema?.properties && createResponseDetails(`Response (${status})`, responseSchema),
    method === "GET" && createRequestForm(id, url),
  );
}

export const createResponseDetails = (summary, schema) =>
  createElement(
    "details",
    {},
    createElement("summary", {}, summary),
    createCodeBlock(JSON.stringify(buildExample(schema, false), null, 2)),
    createFieldTable(schema),
  );

const createPart = (heading, content) => content && [createElement("h3", {}, heading), content];

const createCodeBlock = (text) => createElement("pre", { tabindex: 0 }, text);

const buildParameterSchema = (parameters) => ({
  type: "object",
  properties: Object.fromEntries(parameters.map(({ name, schema, description }) => [name, { description, ...schema }])),
  required: parameters.filter(({ required }) => required).map(({ name }) => name),
});

/** Returns a URL relative to this page. */
function buildExampleUrl(path, parameters) {
  const query = buildExample(buildParameterSchema(parameters.filter((parameter) => parameter.in === "query")), true);
  // The only path parameter is a user's id.
  return `${path.slice(1).replace(/{.*}/, "ana")}?${new URLSearchParams(query)}`.replace(/\?$/, "");
}

const quoteForShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function formatCommand(method, url, body, needsToken) {
  const lines = [
    `curl ${method === "GET" ? "" : `-X ${method} `}${quoteForShell(new URL(url, location).href)}`,
    needsToken && '-H "Authorization: Bearer $KINREC_TOKEN"',
    body && `-H 'Content-Type: ${JSON_TYPE}'`,
    body && `-d ${quoteForShell(JSON.stringify(body))}`,
  ];
  return lines.filter(Boolean).join(" \\\n  ");
}

function createRequestForm(id, url) {
  const [path, query] = url.split("?");
  const input = createElement("input", { id: `${id}-query`, class: "code", value: query, autocapitalize: "off" });
  const output = createElement("div");

  async function renderResponse() {
    const { status, text } = await sendRequest(`${path}?${input.value}`);
    const body = parseJson(text);
    return [createNote(`Status ${status}`), createCodeBlock(body ? JSON.stringify(body, null, 2) : text)];
  }

  const form = createForm(
    {},
    () => output.replaceChildren(createPanel(renderResponse)),
    createLabeledControl("Query string", input),
    createSubmitButton(`${id}-send`, "Send"),
  );
  return createElement("details", {}, createElement("summary", {}, "Try it"), form, output);
}
