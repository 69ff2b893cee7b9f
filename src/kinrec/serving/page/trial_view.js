// A trial session: the lists that a visitor would get after choosing the items of a basket. Nothing is stored.

import { FIRST_PAGE, buildChangedAddress, getParameter } from "./address.js";
import { buildAddressWithoutItem, buildTrialAddress, getBasket } from "./basket.js";
import { createCard, createElement, createNote } from "./dom.js";
import { createActionLink, createDomainNote, createEntryList, createItemEntry, createUserLink } from "./entries.js";
import { createButtonLink, createColumns, createViewHeader } from "./layout.js";
import { addItemDetails, fetchUsers } from "./lookup.js";
import { createPanel } from "./panel.js";
import { createRecommendations } from "./recommendations.js";
import { createRulesForm } from "./rules_form.js";

export async function renderTrialView() {
  const [user, basket] = [getParameter("trial_user"), getBasket()];
  const visitor = user ? createUserLink((await fetchUsers([user]))[0]) : "An anonymous visitor";
  const anonymousLink =
    user && createButtonLink(buildChangedAddress({ trial_user: null, ...FIRST_PAGE }), "Continue anonymously");
  return [
    createViewHeader("Trial session · nothing is stored", visitor, anonymousLink),
    createColumns(
      "with-basket",
      createRulesForm(true),
      createCard(
        "basket",
        "Basket",
        basket.length
          ? createBasketList(basket)
          : createNote("Choose + beside any item, and see how the list changes."),
      ),
      createCard("recommendations", "Recommended next", createRecommendations(user, basket)),
    ),
  ];
}

const createBasketList = (basket) =>
  createPanel(async () => {
    const entries = (await addItemDetails(basket)).map((entry) => {
      const removeLink = createActionLink(buildAddressWithoutItem(entry), "×", `Remove ${entry.title ?? entry.item}`);
      return createItemEntry(
        entry,
        entry.attributes ? createDomainNote(entry) : createNote("The model has no such item."),
        removeLink,
      );
    });
    const clearLink = createElement("a", { href: buildTrialAddress([]) }, "Empty the basket");
    return [createEntryList(entries, "ol"), createElement("div", { class: "pager" }, clearLink)];
  });
