// The names and attributes of users and items, from POST /lookup.

import { postJson } from "./api.js";

/** Returns `entries`, which have an `item` and a `domain`, with the `title` and `attributes` of each known item. */
export async function addItemDetails(entries) {
  const { items } = await postJson("lookup", { items: entries.map(({ item, domain }) => ({ item, domain })) });
  return entries.map((entry, index) => ({ ...entry, ...items[index] }));
}

/** Returns `{user}` for each of `ids`, with the `name` and `attributes` of each known user. */
export async function fetchUsers(ids) {
  const { users } = await postJson("lookup", { users: ids });
  return ids.map((user, index) => ({ user, ...users[index] }));
}
