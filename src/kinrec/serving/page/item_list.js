// One page of a ranked list of items, under the rules of the address.

import { FIRST_PAGE, buildChangedAddress, getParameter } from "./address.js";
import { createElement, createNote, createText } from "./dom.js";
import { createEntryList, createItemEntry } from "./entries.js";
import { addItemDetails } from "./lookup.js";
import { getDomains, getListDomain } from "./model.js";
import { createPanel } from "./panel.js";
import { buildRuleFields, hasActiveRules } from "./rules.js";
import { showRuleError } from "./rules_form.js";

const PAGE_SIZE = 10;

/**
 * `fetchList(fields)` returns `items`, each with a `domain` and a `basis` that `bases` describes, and `notes`.
 * `offsetName` is the list's parameter in the address. `annotateEntries(items, elements)` returns further content.
 */
export const createItemList = ({ fetchList, bases, offsetName = "offset", annotateEntries }) =>
  createPanel(async () => {
    const offset = Math.max(parseInt(getParameter(offsetName)) || 0, 0);
    let list;
    try {
      list = await fetchList({ ...buildRuleFields(), offset, k: PAGE_SIZE + 1 });
    } catch (error) {
      if (showRuleError(error)) return createNote("Correct the marked rule to see this list.");
      if (error.field === "kind") return createNote("The model's events have no orders or visits with several items.");
      throw error;
    }
    const pager = createPager(offsetName, offset, list.items.length > PAGE_SIZE);
    const notes = Object.entries(list.notes ?? {}).map(([note, count]) => createNote(`Not used: ${note} (${count}).`));
    if (!list.items.length) return [createNote(describeEmptyList(offset)), notes, pager];

    const items = await addItemDetails(list.items.slice(0, PAGE_SIZE));
    const describeBasis = ({ basis }) => createElement("p", { class: "note basis" }, bases[basis] ?? basis);
    const hasOneBasis = items.every(({ basis }) => basis === items[0].basis);
    const entries = items.map((item) => createItemEntry(item, !hasOneBasis && describeBasis(item)));
    return [
      hasOneBasis && describeBasis(items[0]),
      createEntryList(entries, "ol"),
      annotateEntries?.(items, entries),
      notes,
      pager,
    ];
  });

/** Returns links that select the domain of the view's lists, if the model has several. */
export function createDomainTabs() {
  const createTab = (domain, index) =>
    createElement(
      "a",
      {
        id: `domain-${index}`,
        href: buildChangedAddress({ to: domain, ...FIRST_PAGE }),
        "aria-current": String(domain === getListDomain()),
      },
      createText(domain),
    );
  return (
    getDomains().length > 1 &&
    createElement("nav", { class: "tabs", "aria-label": "Domain of the lists" }, getDomains().map(createTab))
  );
}

function describeEmptyList(offset) {
  if (offset) return "There are no more items.";
  return hasActiveRules() ? "No item meets the rules." : "There are no items to list.";
}

function createPager(offsetName, offset, hasNextPage) {
  const createLink = (rel, label, newOffset) =>
    createElement(
      "a",
      {
        id: `${offsetName}-${rel}`,
        rel,
        href: buildChangedAddress({ [offsetName]: newOffset > 0 ? newOffset : null }),
      },
      label,
    );
  const links = [
    offset > 0 && createLink("prev", "Previous", offset - PAGE_SIZE),
    hasNextPage && createLink("next", "Next", offset + PAGE_SIZE),
  ];
  return links.some(Boolean) && createElement("div", { class: "pager" }, links);
}
