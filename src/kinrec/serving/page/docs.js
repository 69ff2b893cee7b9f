// The entry point of /docs, which renders /openapi.json.

import { getJson } from "./api.js";
import { createOperation, createResponseDetails } from "./docs_operation.js";
import { resolveReferences, setExampleDomain } from "./docs_schemas.js";
import { createElement } from "./dom.js";
import { createPanel } from "./panel.js";

async function renderDocumentation() {
  const openapi = await getJson("openapi.json");
  // Without the token, the domains are unknown.
  const domains = Object.keys((await getJson("info").catch(() => null))?.domains ?? {});
  if (domains.length > 1) setExampleDomain(domains[0]);
  const operations = Object.entries(resolveReferences(openapi)).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, operation]) => ({
      ...operation,
      id: `${method}${path}`.match(/\w+/g).join("-"),
      method: method.toUpperCase(),
      path,
      needsToken: (operation.security ?? openapi.security)?.length > 0,
    })),
  );
  const createIndexLink = ({ id, method, path }) =>
    createElement("a", { href: `#${id}` }, createElement("span", { class: "note" }, method), ` ${path}`);
  return [
    createElement("nav", { "aria-label": "Routes" }, operations.map(createIndexLink)),
    createElement("div", {}, createIntroduction(openapi), operations.map(createOperation)),
  ];
}

const createIntroduction = (openapi) =>
  createElement(
    "section",
    { class: "card operation" },
    createElement("h1", {}, "HTTP API"),
    createElement(
      "p",
      {},
      `kinrec ${openapi.info.version}. In the examples, replace the ids with your own. `,
      openapi.security && [
        "“Try it” uses the token that you entered in the ",
        createElement("a", { href: "./" }, "console"),
        ".",
      ],
    ),
    createResponseDetails(
      "Error response (4XX, 503)",
      resolveReferences(openapi, openapi.components.schemas.ErrorResponse),
    ),
  );

const panel = createPanel(renderDocumentation);
// The browser looked for the fragment's element before it existed.
panel.addEventListener("panelload", () => document.getElementById(location.hash.slice(1))?.scrollIntoView(), {
  once: true,
});
document.querySelector("main").replaceChildren(panel);
