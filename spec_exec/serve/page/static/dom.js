// Helpers that build the page's elements. A string always becomes text, and never markup.

/** Returns a new HTML element, whose children are elements or strings. */
export function element(tag, className, ...children) {
  const created = document.createElement(tag);
  if (className) created.className = className;
  created.append(...children);
  return created;
}

/** Returns a new SVG element. */
export function svgElement(tag, attributes, ...children) {
  const created = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) created.setAttribute(name, value);
  created.append(...children);
  return created;
}

/** Sets an element's text only if it has changed, so that a selection survives and nothing is read aloud twice. */
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

const NEAR_END_PIXELS = 40;

/** Calls `change`, and keeps a box scrolled to its end, unless the reader has scrolled away from there. */
export function followEnd(box, change) {
  const wasAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < NEAR_END_PIXELS;
  change();
  if (wasAtEnd) box.scrollTop = box.scrollHeight;
}
