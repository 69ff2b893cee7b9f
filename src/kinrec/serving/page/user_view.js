// A user's attributes, recommendations, history and people to follow.

import { buildPageAddress } from "./address.js";
import { getJson } from "./api.js";
import { FRIEND_BASES } from "./bases.js";
import { createCard, createElement, createNote, createText } from "./dom.js";
import { createEntryList, createUserEntry } from "./entries.js";
import { createHistory } from "./history.js";
import { createAttributeCard, createButtonLink, createColumns, createViewHeader } from "./layout.js";
import { fetchUsers } from "./lookup.js";
import { modelInfo, supportsFoldIn } from "./model.js";
import { createPanel } from "./panel.js";
import { createRecommendations } from "./recommendations.js";
import { createRulesForm } from "./rules_form.js";

export async function renderUserView(user) {
  const [{ name, attributes }] = await fetchUsers([user]);
  const isKnown = attributes || (await getJson("history", { user, k: 1 })).rows.length > 0;
  const trialLink =
    supportsFoldIn() &&
    createButtonLink(buildPageAddress({ trial: "", trial_user: user }), "Try a session as this user");
  return [
    createViewHeader(
      [isKnown ? "User" : "Unknown user", name && [" ", createText(user)]],
      createText(name ?? user),
      isKnown && trialLink,
    ),
    isKnown
      ? createAttributeCard(attributes ?? {}, name)
      : createElement(
          "p",
          { class: "notice" },
          "The model has no user with this id. The lists are those of any new visitor.",
        ),
    createColumns(
      "with-sidebar",
      createRulesForm(true),
      createCard("recommendations", "Recommended", createRecommendations(user)),
      [
        createCard("history", "History", createHistory(user)),
        modelInfo.can.includes("friends") && createCard("friends", "People to follow", createFriendList(user)),
      ],
    ),
  ];
}

const createFriendList = (user) =>
  createPanel(async () => {
    const { friends } = await getJson("friends", { user, k: 5 });
    if (!friends.length) return createNote("There is nobody to suggest.");
    const [{ basis }] = friends;
    const users = await fetchUsers(friends.map(({ friend }) => friend));
    return [createNote(FRIEND_BASES[basis] ?? basis), createEntryList(users.map(createUserEntry), "ol")];
  });
