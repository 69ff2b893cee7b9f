// The basket of the trial session. It exists only in the address.

import { buildPageAddress, getParameters } from "./address.js";

/** Returns `{item, domain}` for each item, oldest first. */
export function getBasket() {
  const parameters = getParameters();
  const domains = parameters.getAll("basket_domain");
  return parameters.getAll("basket").map((item, index) => ({ item, domain: domains[index] }));
}

export const buildAddressWithItem = (entry) => buildTrialAddress([...getOtherItems(entry), entry], entry.domain);

export const buildAddressWithoutItem = (entry) => buildTrialAddress(getOtherItems(entry));

/** `defaultDomain` is that of the list, unless the current address selects one. */
export const buildTrialAddress = (basket, defaultDomain) =>
  buildPageAddress({
    trial: "",
    basket: basket.map(({ item }) => item),
    basket_domain: basket.map(({ domain }) => domain),
    to: getParameters().get("to") ?? defaultDomain,
  });

const getOtherItems = ({ item, domain }) =>
  getBasket().filter((other) => other.item !== String(item) || other.domain !== domain);
