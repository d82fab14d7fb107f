// A minimal virtual DOM: views return virtual nodes, and `patchChildren` updates the document. No string is ever
// parsed as markup.

import { escapeInvisible } from "./format.js";

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const TEXT_ATTRIBUTES = new Set(["title", "aria-label", "data-label"]);
const renderState = new WeakMap();

/**
 * Creates a virtual node, as hyperscript does. `tag` may include classes, as in "p.note". The attribute `key`
 * identifies a node among its siblings, and attributes that start with `on` are event handlers.
 */
export function h(tag, ...args) {
  const [name, ...classes] = tag.split(".");
  const attributes = args[0]?.constructor === Object ? { ...args.shift() } : {};
  attributes.class = [...classes, attributes.class].filter(Boolean).join(" ") || null;
  return new VirtualNode(name, attributes, args);
}

class VirtualNode {
  constructor(name, { key, ...attributes }, children) {
    Object.assign(this, { name, key, attributes, children });
  }
}

/**
 * Updates only the nodes that differ from `children`, which preserves focus, selection, scroll position and input.
 */
export function patchChildren(parent, children) {
  const unusedNodes = new Map([...parent.childNodes].map((node) => [renderState.get(node)?.identity, node]));
  const orderedNodes = [...iterIdentifiedChildren(children)].map(([identity, child]) => {
    const node = unusedNodes.get(identity) ?? createNode(parent, child);
    unusedNodes.delete(identity);
    if (child instanceof VirtualNode) updateElement(node, child);
    else updateText(node, escapeInvisible(String(child)));
    renderState.set(node, { identity, attributes: child.attributes });
    return node;
  });
  for (const node of unusedNodes.values()) node.remove();
  reorderChildren(parent, orderedNodes);
}

/**
 * A child with no key is identified by its index path, which an omitted sibling or a longer nested list does not
 * change.
 */
function* iterIdentifiedChildren(children, pathPrefix = "") {
  for (const [index, child] of children.entries()) {
    if (Array.isArray(child)) yield* iterIdentifiedChildren(child, `${pathPrefix}${index}.`);
    else if (child != null && child !== false && child !== "") {
      yield [`${child.name ?? "#"} ${child.key === undefined ? pathPrefix + index : `=${child.key}`}`, child];
    }
  }
}

function createNode(parent, child) {
  if (!(child instanceof VirtualNode)) return document.createTextNode("");
  return document.createElementNS(child.name === "svg" ? SVG_NAMESPACE : parent.namespaceURI, child.name);
}

function updateElement(node, { attributes, children }) {
  const previousAttributes = renderState.get(node)?.attributes ?? {};
  for (const name in { ...previousAttributes, ...attributes }) {
    const value = attributes[name];
    if (value === previousAttributes[name]) continue;
    if (name.startsWith("on")) node[name] = value ?? null;
    else if (name === "style") node.style.cssText = value ?? "";
    else if (value == null || value === false) node.removeAttribute(name);
    else node.setAttribute(name, TEXT_ATTRIBUTES.has(name) ? escapeInvisible(value) : value);
  }
  patchChildren(node, children);
}

/**
 * Replaces only the words that changed, so that a selection survives the update of a time in the same text node.
 */
function updateText(node, text) {
  if (node.data === text) return;
  const [oldWords, newWords] = [node.data.split(" "), text.split(" ")];
  if (oldWords.length !== newWords.length) {
    node.data = text;
    return;
  }
  let offset = 0;
  newWords.forEach((word, index) => {
    if (word !== oldWords[index]) node.replaceData(offset, oldWords[index].length, word);
    offset += word.length + 1;
  });
}

/**
 * Moving a node clears its focus and selection, so a node that has either stays, and its siblings are moved
 * instead.
 */
function reorderChildren(parent, orderedNodes) {
  let nextNode = parent.firstChild;
  for (const node of orderedNodes) {
    if (node === nextNode || (nextNode && hasFocusOrSelection(node) && isAfter(node, nextNode)))
      nextNode = node.nextSibling;
    else parent.insertBefore(node, nextNode);
  }
}

function hasFocusOrSelection(node) {
  return node.isConnected && (node.contains(document.activeElement) || getSelection().containsNode(node, true));
}

function isAfter(node, otherNode) {
  return otherNode.compareDocumentPosition(node) & Node.DOCUMENT_POSITION_FOLLOWING;
}
