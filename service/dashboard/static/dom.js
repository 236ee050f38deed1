// Building and updating the page. Strings only ever become text nodes or attribute values, never markup.

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== null && value !== undefined && value !== false) element.setAttribute(name, value);
  }
  element.append(...nodes(children));
  return element;
}

const nodes = (children) =>
  children
    .flat(Infinity)
    .filter((child) => child !== null && child !== undefined && child !== false && child !== "")
    .map((child) => (child instanceof Node ? child : document.createTextNode(child)));

export const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/**
 * Give `parent` these children by changing only what differs, so that a refresh disturbs no click, selection or
 * scroll position. The focus follows its `data-key` when rows change places.
 */
export function update(parent, ...children) {
  const key = parent.contains(document.activeElement) && document.activeElement.dataset.key;
  patchChildren(parent, nodes(children));
  if (key && document.activeElement.dataset.key !== key) {
    parent.querySelector(`[data-key="${CSS.escape(key)}"]`)?.focus({ preventScroll: true });
  }
}

/** Whether the pointer or the keyboard is at work in there. A touch screen goes on hovering where it was tapped. */
export const inUse = (element) =>
  element.matches(":has(:focus-visible)") || (matchMedia("(hover: hover)").matches && element.matches(":hover"));

function patchChildren(parent, wanted) {
  const present = [...parent.childNodes];
  wanted.forEach((node, index) => (present[index] ? patch(present[index], node) : parent.append(node)));
  present.slice(wanted.length).forEach((node) => node.remove());
}

function patch(node, wanted) {
  if (node.nodeName !== wanted.nodeName) {
    node.replaceWith(wanted);
  } else if (node instanceof Element) {
    for (const name of node.getAttributeNames()) if (!wanted.hasAttribute(name)) node.removeAttribute(name);
    for (const { name, value } of wanted.attributes)
      if (node.getAttribute(name) !== value) node.setAttribute(name, value);
    patchChildren(node, [...wanted.childNodes]);
  } else if (node.data !== wanted.data) {
    node.data = wanted.data;
  }
}
