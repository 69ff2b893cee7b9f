// The form that asks for the server's token.

import { getToken, setToken } from "./api.js";
import { createForm, createLabeledControl, createSubmitButton } from "./controls.js";
import { createElement } from "./dom.js";

/** Calls `handleLogin` once a token has been entered. */
export function createLoginForm(handleLogin) {
  const input = createElement("input", { id: "token", type: "password", autocomplete: "off", required: true });
  const message = getToken() ? "The token is invalid." : "This server requires a token.";

  function submitToken() {
    setToken(input.value.trim());
    handleLogin();
  }

  return createForm(
    { class: "card login" },
    submitToken,
    createElement("h1", {}, "Sign in"),
    createElement("p", { class: getToken() ? "field-error" : "note", role: "alert" }, message),
    createLabeledControl("Token", input),
    createSubmitButton("unlock", "Unlock"),
  );
}
