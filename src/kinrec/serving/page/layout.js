// The parts that every view has.

import { createDefinitionList, createElement, createText } from "./dom.js";
import { formatAttribute } from "./format.js";

/** `kicker` is the line above the title. */
export const createViewHeader = (kicker, title, ...actions) =>
  createElement(
    "div",
    { class: "view-header" },
    createElement(
      "div",
      {},
      kicker && createElement("p", { class: "kicker" }, kicker),
      createElement("h1", { tabindex: -1 }, title),
    ),
    actions,
  );

export const createButtonLink = (href, label) => createElement("a", { class: "button", href }, label);

/** Each of `columns` is a card, or an array of cards. */
export const createColumns = (layoutName, ...columns) =>
  createElement(
    "div",
    { class: `columns ${layoutName}` },
    columns.map((cards) => createElement("div", {}, cards)),
  );

/** Returns a card of `attributes`, apart from any whose value is already shown as `title`. */
export function createAttributeCard(attributes, title) {
  const entries = Object.entries(attributes)
    .filter(([, value]) => value !== title)
    .map(([name, value]) => [createText(name), createText(formatAttribute(value))]);
  return (
    entries.length > 0 &&
    createElement(
      "section",
      { id: "attributes", class: "card", "aria-label": "Attributes" },
      createDefinitionList(entries),
    )
  );
}
