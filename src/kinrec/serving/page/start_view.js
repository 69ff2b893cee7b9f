// The served model and its health, the trending items, and some users to open.

import { getJson } from "./api.js";
import { createCard, createDefinitionList, createElement, createNote } from "./dom.js";
import { createEntryList, createUserEntry } from "./entries.js";
import { formatDate, formatNumber, formatTime } from "./format.js";
import { createColumns, createViewHeader } from "./layout.js";
import { modelInfo } from "./model.js";
import { createPanel } from "./panel.js";
import { createRecommendations } from "./recommendations.js";
import { createRulesForm } from "./rules_form.js";

const SAMPLE_USER_COUNT = 10;

export const renderStartView = () => [
  createViewHeader(null, "Overview"),
  createElement("section", { id: "model", class: "card", "aria-label": "The model" }, createPanel(renderModel)),
  createColumns(
    "with-sidebar",
    createRulesForm(false),
    createCard("recommendations", "Trending", createRecommendations()),
    createCard("users", "Sample users", createPanel(renderSampleUsers)),
  ),
];

async function renderModel() {
  const health = await getJson("health");
  const sumDomains = (key) =>
    formatNumber(Object.values(modelInfo.domains).reduce((sum, domain) => sum + domain[key], 0));
  const facts = createDefinitionList([
    [
      "Status",
      createElement("span", { class: `status ${health.status}` }, health.status === "ok" ? "Healthy" : "Degraded"),
    ],
    ["Model", [`${modelInfo.model} `, createElement("code", {}, modelInfo.id)]],
    ["Fitted", formatTime(modelInfo.fitted_at)],
    ["Updated", formatTime(modelInfo.updated_at)],
    ["Data", modelInfo.data_range?.map((time) => formatDate(time) ?? time).join(" – ")],
    ["Users", formatNumber(modelInfo.users)],
    ["Items", sumDomains("items")],
    ["Interactions", sumDomains("interactions")],
  ]);
  const problem = describeProblem(health);
  return [facts, problem && createElement("p", { class: "notice" }, problem)];
}

function describeProblem({ status, store }) {
  if (store === "unavailable") return "The event store cannot be reached, so new events are refused. Lists are served.";
  if (status !== "ok") return "The model cannot be reloaded or updated, so lists may be out of date. See the log.";
  return store === "none" && "This server has no event store, so it does not accept new events.";
}

async function renderSampleUsers() {
  const { users } = await getJson("search/users", { k: SAMPLE_USER_COUNT });
  return [createNote("Open one to judge their lists."), createEntryList(users.map(createUserEntry))];
}
