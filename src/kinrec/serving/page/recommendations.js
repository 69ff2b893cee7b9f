// A user's recommendations, and the reasons for each.

import { postJson } from "./api.js";
import { RECOMMENDATION_BASES } from "./bases.js";
import { createElement, createText, joinElements } from "./dom.js";
import { createItemLink, createUserLink } from "./entries.js";
import { createDomainTabs, createItemList } from "./item_list.js";
import { fetchUsers } from "./lookup.js";
import { getListDomain, supportsFoldIn } from "./model.js";
import { createPanel } from "./panel.js";
import { buildSeenFields } from "./rules.js";

const REASON_COUNT = 2;
const USER_KINDS = ["friend", "follower"];

/** Without `user`, the list is for an anonymous user. `basket` has `{item, domain}` entries. */
export function createRecommendations(user = null, basket = []) {
  const query = { domain: getListDomain(), basket: basket.length ? basket : null };
  const seenFields = user === null && !query.basket ? {} : buildSeenFields();

  async function fetchList(fields) {
    const { lists, notes } = await postJson("recommend", { ...fields, ...query, ...seenFields, users: user && [user] });
    const [{ items, domain, basis }] = lists;
    return { items: items.map((item) => ({ ...item, domain, basis })), notes };
  }

  // Reasons take longer than the list, and a failure to load them must not hide it.
  const annotateEntries = (items, entries) =>
    supportsFoldIn() &&
    items[0].basis !== "popular" &&
    createPanel(async () => {
      const reasons = await fetchReasons({
        ...query,
        user,
        items: items.map(({ item }) => item),
        reasons: REASON_COUNT,
      });
      items.forEach(({ item }, index) => {
        const itemReasons = reasons.filter((reason) => reason.item === item);
        if (itemReasons.length) entries[index].querySelector("div").append(renderReasons(itemReasons));
      });
    });

  return [createDomainTabs(), createItemList({ fetchList, bases: RECOMMENDATION_BASES, annotateEntries })];
}

/** Returns the reasons of POST /explain, with the `name` of each that is a user. */
async function fetchReasons(query) {
  const { reasons } = await postJson("explain", query);
  const userReasons = reasons.filter(({ kind }) => USER_KINDS.includes(kind));
  const users = userReasons.length ? await fetchUsers(userReasons.map(({ reason }) => reason)) : [];
  userReasons.forEach((reason, index) => (reason.name = users[index].name));
  return reasons;
}

const renderReasons = (reasons) =>
  createElement("p", { class: "note reasons" }, "Because of ", joinElements(reasons.map(renderReason), " · "));

function renderReason({ kind, reason, reason_domain: domain, reason_title: title, name }) {
  if (kind === "item") {
    return [
      createItemLink({ item: reason, domain, title }),
      domain !== getListDomain() && [" in ", createText(domain)],
    ];
  }
  if (kind === "attribute") return ["its ", createText(reason.replace(/ = (.*)/s, " ($1)"))];
  return [kind === "friend" ? "following " : "the follower ", createUserLink({ user: reason, name })];
}
