// Controls that write a SQL condition, for people who do not know the syntax.

import { createLabeledControl, createSelect } from "./controls.js";
import { createButton, createElement } from "./dom.js";

const quoteText = (text) => `'${text.replaceAll("'", "''")}'`;
const quoteColumn = (name) => `"${name.replaceAll('"', '""')}"`;
const createComparison = (operator, formatValue) => (column, value) => `${column} ${operator} ${formatValue(value)}`;
const formatSubstringTest = (column, value) => `${column} ILIKE ${quoteText(`%${value}%`)}`;

/** For each kind of attribute: the type of its value's input, and a function for each operator. */
const KINDS = {
  category: {
    inputType: "text",
    operators: {
      is: createComparison("=", quoteText),
      "is not": createComparison("IS DISTINCT FROM", quoteText),
      contains: formatSubstringTest,
    },
  },
  tags: {
    inputType: "text",
    operators: { include: createComparison("=", quoteText), "do not include": createComparison("<>", quoteText) },
  },
  text: {
    inputType: "text",
    operators: {
      contains: formatSubstringTest,
      "does not contain": (column, value) => `NOT ${formatSubstringTest(column, value)}`,
    },
  },
  number: {
    inputType: "number",
    operators: {
      "is below": createComparison("<", Number),
      "is above": createComparison(">", Number),
      is: createComparison("=", Number),
    },
  },
  date: {
    inputType: "date",
    operators: { "is on or after": createComparison(">=", quoteText), "is before": createComparison("<", quoteText) },
  },
  boolean: { operators: { "is yes": (column) => column, "is no": (column) => `NOT ${column}` } },
};

/** Returns controls that append a condition on one of `columns` to `target`, and submit its form. */
export function createConditionBuilder(target, columns) {
  const names = Object.keys(columns).filter((name) => columns[name].kind in KINDS);
  if (!names.length) return null;
  const getKind = () => KINDS[columns[columnSelect.value].kind];
  const columnSelect = createSelect(
    { id: `${target.id}-column`, onchange: updateControls },
    names.map((name) => [name, name]),
  );
  const operatorSelect = createElement("select", { id: `${target.id}-operator` });
  const valueInput = createElement("input", { id: `${target.id}-value`, step: "any", onkeydown: handleKey });

  function updateControls() {
    operatorSelect.replaceChildren(...Object.keys(getKind().operators).map((label) => new Option(label)));
    Object.assign(valueInput, { type: getKind().inputType ?? "text", disabled: !getKind().inputType, value: "" });
  }

  function handleKey(event) {
    if (event.key !== "Enter") return;
    event.preventDefault();
    appendCondition();
  }

  function appendCondition() {
    if (!valueInput.disabled && !valueInput.value) return valueInput.focus();
    const condition = getKind().operators[operatorSelect.value](quoteColumn(columnSelect.value), valueInput.value);
    const previous = /\bor\b/i.test(target.value) ? `(${target.value})` : target.value.trim();
    target.value = previous ? `${previous} AND ${condition}` : condition;
    target.focus();
    target.form.requestSubmit();
  }

  updateControls();
  return createElement(
    "details",
    { class: "builder" },
    createElement("summary", {}, "Build a condition"),
    createElement(
      "div",
      {},
      createLabeledControl("Attribute", columnSelect),
      createLabeledControl("Comparison", operatorSelect),
      createLabeledControl("Value", valueInput),
      createButton("Add", appendCondition),
    ),
  );
}
