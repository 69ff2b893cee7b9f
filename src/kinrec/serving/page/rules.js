// The rules of the address, as fields of a request.

import { getParameter } from "./address.js";

export const DEFAULT_RULES = { max_count: "2", factor: "2", diversity: "0" };

export const getRule = (name) => getParameter(name) ?? DEFAULT_RULES[name] ?? "";

export const hasActiveRules = () => ["where", "max_per", "boost", "diversity", "seen"].some(getParameter);

/** The server validates the values. */
export const buildRuleFields = () => ({
  where: getParameter("where"),
  max_per: getParameter("max_per") && [`${getRule("max_per")}=${getRule("max_count")}`],
  boost: getParameter("boost") && [`${getRule("boost")}=${getRule("factor")}`],
  diversity: getRule("diversity"),
});

export const buildSeenFields = () => ({ keep_seen: getRule("seen") === "keep", seen_only: getRule("seen") === "only" });
