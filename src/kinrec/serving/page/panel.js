// A region that loads its own content, with a loading state, an error message and a retry.

import { RequestError } from "./api.js";
import { createButton, createElement, flattenChildren } from "./dom.js";

/** Returns an element that shows the result of the async function `render`. */
export function createPanel(render) {
  const panel = createElement("div", { class: "panel", tabindex: -1 });

  async function loadContent() {
    panel.ariaBusy = true;
    panel.replaceChildren(createElement("p", { class: "loading", role: "status" }, "Loading…"));
    try {
      panel.replaceChildren(...flattenChildren(await render()));
    } catch (error) {
      if (error.name === "AbortError") return;
      panel.replaceChildren(renderError(error, retryLoad));
      if (!(error instanceof RequestError)) reportError(error);
    }
    panel.ariaBusy = false;
    panel.dispatchEvent(new Event("panelload", { bubbles: true }));
  }

  function retryLoad() {
    panel.focus({ preventScroll: true }); // The focused button is about to be removed.
    loadContent();
  }

  loadContent();
  return panel;
}

function renderError(error, retryLoad) {
  const message = error instanceof RequestError ? error.message : "The server's response cannot be displayed.";
  return createElement(
    "div",
    { class: "error", role: "alert" },
    createElement("p", {}, message),
    createButton("Try again", retryLoad),
  );
}
