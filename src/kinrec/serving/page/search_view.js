// The users and items that match a text.

import { buildPageAddress } from "./address.js";
import { getJson } from "./api.js";
import { createCard, createElement, createNote, createText } from "./dom.js";
import { createDomainNote, createEntryList, createItemEntry, createUserEntry } from "./entries.js";
import { createColumns, createViewHeader } from "./layout.js";
import { createPanel } from "./panel.js";

const MAX_RESULT_COUNT = 20;

export function renderSearchView(text) {
  // A user who has only posted events is not found until those are folded into the model.
  const userLink = text && createElement("a", { href: buildPageAddress({ user: text }) }, "Open it as a user id");
  return [
    text ? createViewHeader("Search", createText(text)) : createViewHeader("Search", "A sample of users and items"),
    createColumns(
      "halves",
      createCard(
        "items",
        "Items",
        createResultList(
          "items",
          text,
          (entry) => createItemEntry(entry, createDomainNote(entry)),
          "No item has this name or id.",
        ),
      ),
      createCard(
        "users",
        "Users",
        createResultList("users", text, createUserEntry, ["No user has this name or id. ", userLink]),
      ),
    ),
  ];
}

const createResultList = (kind, text, createResultEntry, emptyMessage) =>
  createPanel(async () => {
    const results = (await getJson(`search/${kind}`, { text, k: MAX_RESULT_COUNT + 1 }))[kind];
    if (!results.length) return createNote(emptyMessage);
    const hasMore = text && results.length > MAX_RESULT_COUNT;
    return [
      createEntryList(results.slice(0, MAX_RESULT_COUNT).map(createResultEntry)),
      hasMore && createNote("There are more. Type more to narrow the search."),
    ];
  });
