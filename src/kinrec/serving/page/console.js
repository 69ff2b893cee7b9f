// The entry point: renders the view that the address selects, whenever the address changes.

import { buildPageAddress, getPageKey, getParameter, getParameters } from "./address.js";
import { cancelRequests } from "./api.js";
import { getBasket } from "./basket.js";
import { renderItemView } from "./item_view.js";
import { createLoginForm } from "./login.js";
import { getDomains, loadModelInfo, modelInfo, supportsFoldIn } from "./model.js";
import { createPanel } from "./panel.js";
import { initializeSearchBox, updateSearchBox } from "./search_box.js";
import { renderSearchView } from "./search_view.js";
import { renderStartView } from "./start_view.js";
import { renderTrialView } from "./trial_view.js";
import { renderUserView } from "./user_view.js";

const main = document.querySelector("main");

let renderedPageKey;
/** The id of the control that had the focus before the same page was rendered again. */
let focusedId;

function renderAddress() {
  cancelRequests();
  const isSamePage = renderedPageKey === getPageKey();
  renderedPageKey = getPageKey();
  focusedId = isSamePage ? document.activeElement.id : null;
  // While the same page reloads, it keeps its height, and so its scroll position.
  main.style.minHeight = isSamePage ? `${main.offsetHeight}px` : "";
  if (!isSamePage) scrollTo(0, 0);
  updateSearchBox();
  main.replaceChildren(createPanel(renderView));
}

async function renderView() {
  const [parameters, user, item] = [getParameters(), getParameter("user"), getParameter("item")];
  const isStartView = !user && !item && !parameters.has("search") && !parameters.has("trial");
  if (!modelInfo || isStartView) await loadModelInfo();
  updateNavigation();
  if (user) return renderUserView(user);
  if (item) return renderItemView(item, getParameter("domain") ?? getDomains()[0]);
  if (parameters.has("search")) return renderSearchView(getParameter("search") ?? "");
  return isStartView ? renderStartView() : renderTrialView();
}

function updateNavigation() {
  const itemCount = getBasket().length;
  document.getElementById("start-link").href = buildPageAddress({});
  Object.assign(document.getElementById("trial-link"), {
    href: buildPageAddress({ trial: "" }),
    textContent: itemCount ? `Trial session (${itemCount})` : "Trial session",
    hidden: !supportsFoldIn(),
  });
}

/** Runs whenever a panel has loaded. A navigation removes the focused element, so another must take the focus. */
function handlePanelLoad() {
  const heading = main.querySelector("h1");
  document.title = heading ? `${heading.textContent} · kinrec` : "kinrec";
  if ([document.body, heading, main.firstChild].includes(document.activeElement)) {
    const control = document.getElementById(focusedId);
    (control?.checkVisibility() ? control : heading)?.focus({ preventScroll: true });
  }
  if (!main.querySelector("[aria-busy=true]")) main.style.minHeight = "";
}

function renderLogin() {
  cancelRequests();
  main.replaceChildren(createLoginForm(renderAddress));
  document.getElementById("token").focus();
}

history.scrollRestoration = "manual";
main.addEventListener("panelload", handlePanelLoad);
addEventListener("hashchange", renderAddress);
addEventListener("unauthorized", renderLogin);
initializeSearchBox();
renderAddress();
