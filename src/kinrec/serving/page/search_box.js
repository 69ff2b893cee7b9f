// The search box in the header, which updates the address as the user types.

import { buildPageAddress, getParameters } from "./address.js";

const DEBOUNCE_MILLISECONDS = 250;
const input = document.getElementById("search");

let timer, submittedText;

export function initializeSearchBox() {
  input.addEventListener("input", () => {
    clearTimeout(timer);
    timer = setTimeout(navigateToResults, DEBOUNCE_MILLISECONDS);
  });
  input.form.addEventListener("submit", (event) => {
    event.preventDefault();
    navigateToResults();
  });
}

/** Shows the text of the address. Text that was typed since the box itself set the address is kept. */
export function updateSearchBox() {
  const text = getParameters().get("search");
  if (text !== null && text === submittedText) return;
  clearTimeout(timer);
  submittedText = null;
  input.value = text ?? "";
}

/** One search is one entry of the browser's history, however often its text changes. */
function navigateToResults() {
  clearTimeout(timer);
  submittedText = input.value;
  location[getParameters().has("search") ? "replace" : "assign"](buildPageAddress({ search: input.value }));
}
