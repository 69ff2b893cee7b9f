// Form controls.

import { createElement } from "./dom.js";

/** `options` are pairs of a value and its label. A `value` that is not among them is added, so that it shows. */
export function createSelect(attributes, options, value = options[0][0]) {
  const allOptions = options.some(([other]) => other === value) ? options : [...options, [value, value]];
  const children = allOptions.map(([other, label]) =>
    createElement("option", { value: other, selected: other === value }, label),
  );
  return createElement("select", attributes, children);
}

export const createLabeledControl = (label, control) =>
  createElement("div", { class: "control" }, createElement("label", { for: control.id }, label), control);

export const createSubmitButton = (id, label) => createElement("button", { id, class: "primary" }, label);

/** `handleSubmit` receives the form's fields. The browser never submits them. */
export const createForm = (attributes, handleSubmit, ...children) =>
  createElement(
    "form",
    {
      ...attributes,
      onsubmit(event) {
        event.preventDefault();
        handleSubmit(Object.fromEntries(new FormData(event.target)));
      },
    },
    children,
  );
