// Users and items as links and as list entries.

import { RULE_PARAMETERS, buildPageAddress, getParameter } from "./address.js";
import { buildAddressWithItem } from "./basket.js";
import { createElement, createNote, createText, joinElements } from "./dom.js";
import { formatAttribute, formatCount } from "./format.js";
import { getDomains, getItemColumns, supportsFoldIn } from "./model.js";

const MAX_SUMMARY_ATTRIBUTES = 3;

export const createUserLink = ({ user, name }) =>
  createElement("a", { href: buildPageAddress({ user }) }, createText(name ?? user));

export const createItemLink = ({ item, domain, title }) =>
  createElement("a", { href: buildPageAddress({ item, domain }) }, createText(title ?? item));

export function createUserEntry(entry) {
  const { user, name, interaction_count: count } = entry;
  const parts = [name && String(user), count != null && `${formatCount(count, "item")} in the history`];
  return createEntry(createUserLink(entry), createSummary(parts));
}

/** `details` go below the title, and `action` at the end of the row. */
export const createItemEntry = (entry, details, action = createAddLink(entry)) =>
  createEntry(createItemLink(entry), [summarizeItem(entry), details], action, entry.rank);

/** For lists that mix domains. */
export const createDomainNote = ({ domain }) => getDomains().length > 1 && createNote("In ", createText(domain));

export const createEntryList = (entries, tag = "ul") => createElement(tag, { class: "entries" }, entries);

export const createActionLink = (href, symbol, label) =>
  createElement("a", { class: "action", href, title: label, "aria-label": label }, symbol);

export function createEntry(link, details, action, rank) {
  link.className = "label";
  const rankLabel = rank && createElement("span", { class: "rank" }, String(rank));
  return createElement("li", {}, rankLabel, createElement("div", {}, link, details), action);
}

export const createAddLink = (entry) =>
  supportsFoldIn() &&
  createActionLink(buildAddressWithItem(entry), "+", `Add ${entry.title ?? entry.item} to the trial session`);

/** Returns the id and a few short attributes. Those that the rules name come first. */
function summarizeItem({ item, domain, title, attributes = {} }) {
  const columns = getItemColumns(domain);
  const rules = RULE_PARAMETERS.map(getParameter).join(" ");
  const isShort = (name) => columns[name]?.kind !== "text" && columns[name]?.role !== "title";
  const phrases = Object.keys(attributes)
    .filter(isShort)
    .sort((first, second) => rules.includes(second) - rules.includes(first))
    .slice(0, MAX_SUMMARY_ATTRIBUTES)
    .map((name) => `${name}: ${formatAttribute(attributes[name])}`);
  return createSummary([...phrases, title && String(item)]);
}

const createSummary = (parts) =>
  createElement("p", { class: "note summary" }, joinElements(parts.filter(Boolean).map(createText), " · "));
