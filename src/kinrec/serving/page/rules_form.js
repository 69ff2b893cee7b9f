// The form that edits the rules of the address.

import { FIRST_PAGE, RULE_PARAMETERS, buildChangedAddress } from "./address.js";
import { createConditionBuilder } from "./condition_builder.js";
import { createForm, createLabeledControl, createSelect, createSubmitButton } from "./controls.js";
import { createElement, createNote } from "./dom.js";
import { getItemColumns, getListDomain, modelInfo } from "./model.js";
import { DEFAULT_RULES, getRule, hasActiveRules } from "./rules.js";

const SEEN_OPTIONS = [
  ["", "Leave them out"],
  ["keep", "Include them"],
  ["only", "Only them (buy again)"],
];
const GROUPING_KINDS = ["category", "tags", "boolean"];
/** Equals the breakpoint in console.css below which the form is above the lists. */
const NARROW_SCREEN = "(max-width: 48rem)";

/** `hasSeenRule` is false for lists that belong to no user. */
export function createRulesForm(hasSeenRule) {
  const columns = getItemColumns(getListDomain());
  const isActive = hasActiveRules();
  const form = createForm(
    { novalidate: true },
    applyRules,
    createConditionField("where", "Only list items where", columns),
    createConditionField(
      "boost",
      "Boost items where",
      columns,
      createLabeledControl("Factor", createNumberInput("factor", "any")),
    ),
    createCapField(columns),
    createDiversityField(),
    hasSeenRule &&
      createField("seen", createLabeledControl("Items already seen", createRuleSelect("seen", SEEN_OPTIONS))),
    modelInfo.where && createNote("Always applied: ", createElement("code", {}, modelInfo.where)),
    createElement(
      "div",
      { class: "buttons" },
      createSubmitButton("apply-rules", "Apply"),
      isActive && createResetLink(),
    ),
  );
  const heading = createElement("h2", {}, "Rules", isActive && createElement("span", { class: "badge" }, "active"));
  const open = !matchMedia(NARROW_SCREEN).matches;
  return createElement("details", { id: "rules", class: "card", open }, createElement("summary", {}, heading), form);
}

/** Shows a RequestError at the field that it names. Returns false if the form has no such field. */
export function showRuleError({ field, message }) {
  const errorElement = document.getElementById(`rule-${field}-error`);
  if (!errorElement) return false;
  errorElement.textContent = message;
  document.getElementById(`rule-${field}`).ariaInvalid = true;
  document.getElementById("rules").open = true;
  return true;
}

function applyRules(fields) {
  const changes = Object.entries(fields).map(([name, value]) => [
    name,
    (value !== DEFAULT_RULES[name] && value.trim()) || null,
  ]);
  location.hash = buildChangedAddress({ ...Object.fromEntries(changes), ...FIRST_PAGE });
}

function createResetLink() {
  const changes = Object.fromEntries(RULE_PARAMETERS.map((name) => [name, null]));
  return createElement("a", { href: buildChangedAddress({ ...changes, ...FIRST_PAGE }) }, "Reset");
}

function createField(name, controls, ...children) {
  const errorElement = createElement("p", { id: `rule-${name}-error`, class: "field-error", role: "alert" });
  const field = createElement(
    "div",
    { class: "field" },
    createElement("div", { class: "controls" }, controls),
    errorElement,
    children,
  );
  field.querySelector(`#rule-${name}`).setAttribute("aria-describedby", errorElement.id);
  return field;
}

function createConditionField(name, label, columns, extraControl) {
  const numberColumn = Object.keys(columns).find((column) => columns[column].kind === "number");
  const placeholder = numberColumn ? `e.g. ${numberColumn} ${name === "where" ? "<" : ">"} 20` : "e.g. item <> 'b17'";
  const input = createInput(name, {
    class: "code",
    placeholder,
    autocomplete: "off",
    autocapitalize: "off",
    spellcheck: "false",
  });
  return createField(name, [createLabeledControl(label, input), extraControl], createConditionBuilder(input, columns));
}

function createCapField(columns) {
  const names = Object.keys(columns).filter(
    (name) => GROUPING_KINDS.includes(columns[name].kind) && !columns[name].role,
  );
  if (!names.length && !getRule("max_per")) return null;
  const select = createRuleSelect("max_per", [["", "No limit"], ...names.map((name) => [name, name])]);
  return createField("max_per", [
    createLabeledControl("Limit items per", select),
    createLabeledControl("At most", createNumberInput("max_count", 1)),
  ]);
}

function createDiversityField() {
  const formatPercentage = (value) => `${Math.round(value * 100) || 0}%`;
  const valueLabel = createElement(
    "span",
    { class: "note", "aria-hidden": "true" },
    formatPercentage(getRule("diversity")),
  );
  const oninput = ({ target }) => valueLabel.replaceChildren(formatPercentage(target.value));
  const input = createInput("diversity", { type: "range", min: 0, max: 1, step: 0.01, oninput });
  return createField("diversity", createLabeledControl(["Diversity", valueLabel], input));
}

const createInput = (name, attributes) =>
  createElement("input", { ...attributes, id: `rule-${name}`, name, value: getRule(name) });

const createNumberInput = (name, step) => createInput(name, { type: "number", min: 0, step });

const createRuleSelect = (name, options) => createSelect({ id: `rule-${name}`, name }, options, getRule(name));
