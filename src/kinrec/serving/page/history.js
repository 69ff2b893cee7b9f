// A user's whole history, of which the latest part is loaded first.

import { getJson } from "./api.js";
import { createButton, createElement, createNote, createText } from "./dom.js";
import { createAddLink, createEntry, createEntryList, createItemLink } from "./entries.js";
import { formatCount, formatDate, formatNumber } from "./format.js";
import { getDomains } from "./model.js";
import { createPanel } from "./panel.js";

/** The rows that are shown at first, shared among the domains. */
const FIRST_ROW_COUNT = 10;
/** The server's limit for `k`. */
const MAX_ROW_COUNT = 1000;

export const createHistory = (user) =>
  createPanel(async () => {
    const { rows, counts } = await getJson("history", { user, k: Math.ceil(FIRST_ROW_COUNT / getDomains().length) });
    if (!rows.length) return createNote("No interactions.");
    return Object.entries(counts)
      .sort()
      .map(([domain, count]) => [
        createElement(
          "h3",
          { class: "note" },
          formatCount(count, "item"),
          getDomains().length > 1 && [" in ", createText(domain)],
        ),
        renderRows(user, domain, 0, { rows, counts }),
      ]);
  });

/** Returns the rows of `domain` in a response for `offset`, and a button that loads the following ones. */
function renderRows(user, domain, offset, { rows, counts }) {
  const entries = rows.filter((row) => row.domain === domain).map(createHistoryEntry);
  const nextOffset = offset + entries.length;
  const remainingCount = (counts[domain] ?? 0) - nextOffset;

  function loadNextRows({ target: button }) {
    const panel = createPanel(async () =>
      renderRows(user, domain, nextOffset, await getJson("history", { user, offset: nextOffset, k: MAX_ROW_COUNT })),
    );
    button.replaceWith(panel);
    panel.focus({ preventScroll: true });
  }

  const label = `Show ${formatNumber(Math.min(remainingCount, MAX_ROW_COUNT))} more`;
  return [createEntryList(entries), remainingCount > 0 && createButton(label, loadNextRows)];
}

function createHistoryEntry(row) {
  const date = formatDate(row.timestamp);
  return createEntry(createItemLink(row), date && createNote(date), createAddLink(row));
}
