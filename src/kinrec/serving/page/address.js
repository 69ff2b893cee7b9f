// The URL fragment, which holds all the state of a view. Browsers do not send it to the server.

export const RULE_PARAMETERS = ["where", "max_per", "max_count", "boost", "factor", "diversity", "seen"];
/** These stay in effect from one page to the next. */
const PERSISTENT_PARAMETERS = [...RULE_PARAMETERS, "basket", "basket_domain", "trial_user"];
/** These select the page. The remaining parameters are the domain and the offsets of its lists. */
const PAGE_PARAMETERS = ["search", "user", "item", "domain", "trial"];
export const FIRST_PAGE = { offset: null, together_offset: null };

export const getParameters = () => new URLSearchParams(location.hash.slice(1));

/** Returns null for a missing or blank parameter. */
export const getParameter = (name) => getParameters().get(name)?.trim() || null;

/** Returns a string that is equal for two addresses of the same page. */
export const getPageKey = () => JSON.stringify(PAGE_PARAMETERS.map((name) => getParameters().get(name)));

/** Returns the current address with `changes`. An array repeats a parameter, and null removes it. */
export const buildChangedAddress = (changes) => formatAddress(getParameters(), changes);

/** Returns the address of another page, with the current rules and trial session. */
export function buildPageAddress(page) {
  const persistent = [...getParameters()].filter(([name]) => PERSISTENT_PARAMETERS.includes(name));
  return formatAddress(new URLSearchParams(persistent), page);
}

function formatAddress(parameters, changes) {
  for (const [name, values] of Object.entries(changes)) {
    parameters.delete(name);
    for (const value of [values ?? []].flat()) parameters.append(name, value);
  }
  return `#${parameters}`;
}
