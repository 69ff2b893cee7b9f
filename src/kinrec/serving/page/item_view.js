// An item's attributes, its substitutes and its complements.

import { buildPageAddress } from "./address.js";
import { postJson } from "./api.js";
import { NEIGHBOR_BASES } from "./bases.js";
import { buildAddressWithItem } from "./basket.js";
import { createCard, createElement, createText } from "./dom.js";
import { createDomainTabs, createItemList } from "./item_list.js";
import { createAttributeCard, createButtonLink, createColumns, createViewHeader } from "./layout.js";
import { addItemDetails } from "./lookup.js";
import { getDomains, getListDomain, supportsFoldIn } from "./model.js";
import { createRulesForm } from "./rules_form.js";

export async function renderItemView(item, domain) {
  const [{ title, attributes }] = await addItemDetails([{ item, domain }]);
  if (!attributes) {
    const searchLink = createElement("a", { href: buildPageAddress({ search: item }) }, "Search for it");
    const notice = createElement("p", { class: "notice" }, "The model has no item with this id. ", searchLink, ".");
    return [createViewHeader("Unknown item", createText(item)), notice];
  }
  const createNeighborList = (kind, offsetName) => {
    const fetchList = (fields) => postJson("similar", { ...fields, item, domain, kind, to: getListDomain() });
    return createItemList({ fetchList, bases: NEIGHBOR_BASES, offsetName });
  };
  const kicker = ["Item", title && [" ", createText(item)], getDomains().length > 1 && [" in ", createText(domain)]];
  const addLink =
    supportsFoldIn() && createButtonLink(buildAddressWithItem({ item, domain }), "Add to the trial session");
  return [
    createViewHeader(kicker, createText(title ?? item), addLink),
    createAttributeCard(attributes, title),
    createDomainTabs(),
    createColumns(
      "with-two-lists",
      createRulesForm(false),
      createCard("similar", "Similar items", createNeighborList("similar", "offset")),
      createCard("together", "Bought together", createNeighborList("together", "together_offset")),
    ),
  ];
}
