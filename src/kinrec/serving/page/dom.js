// Building elements. Ids, names and attributes are untrusted, so they enter the DOM only as text nodes.

/** An attribute that is `true` is set without a value, and `onEVENT` adds a listener. Falsy children are skipped. */
export function createElement(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...flattenChildren(children));
  return element;
}

export const flattenChildren = (children) => [children].flat(Infinity).filter(Boolean);

/** Isolates `text`, so that right-to-left characters cannot reorder what surrounds it. */
export const createText = (text) => createElement("bdi", {}, String(text));

export const createNote = (...children) => createElement("p", { class: "note" }, children);

export const createButton = (label, onclick) => createElement("button", { type: "button", onclick }, label);

export const createCard = (id, heading, ...children) =>
  createElement(
    "section",
    { id, class: "card", "aria-labelledby": `${id}-heading` },
    createElement("h2", { id: `${id}-heading` }, heading),
    children,
  );

/** `entries` are pairs of a term and its value. A pair without a value is skipped. */
export const createDefinitionList = (entries) =>
  createElement(
    "dl",
    {},
    entries.map(
      ([term, value]) =>
        value && createElement("div", {}, createElement("dt", {}, term), createElement("dd", {}, value)),
    ),
  );

export const joinElements = (elements, separator) =>
  elements.map((element, index) => [index > 0 && separator, element]);
