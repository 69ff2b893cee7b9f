// What the served model holds and supports, from GET /info.

import { getParameter } from "./address.js";
import { getJson } from "./api.js";

export let modelInfo;

export async function loadModelInfo() {
  modelInfo = await getJson("info");
}

export const getDomains = () => Object.keys(modelInfo.domains);

/** Returns the domain of the view's lists: the selected one, or else that of the view's item, or else the first. */
export const getListDomain = () => getParameter("to") ?? getParameter("domain") ?? getDomains()[0];

/** Reasons and baskets both need a model with fold-in. */
export const supportsFoldIn = () => modelInfo.can.includes("explain");

/** Returns `{kind, role}` for each attribute column of `domain`, by name. */
export const getItemColumns = (domain) => modelInfo.attributes.items[domain]?.columns ?? {};
