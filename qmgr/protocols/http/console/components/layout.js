// The basic components of views.

import { h } from "../dom.js";
import { formatNumber } from "../format.js";

const MAX_UNBROKEN_NAME_LENGTH = 12;

/**
 * Isolates the direction of a user's text, so that it cannot reorder the text around it. A long name wraps after its
 * separators, where that is possible.
 */
export function renderName(text) {
  if (text === "") return null;
  if (!(text?.length > MAX_UNBROKEN_NAME_LENGTH)) return h("bdi", text);
  return h(
    "bdi",
    text.split(/(?<=[_.@])(?![_.@])/).map((part, index) => [index > 0 && h("wbr"), part]),
  );
}

export const renderLink = (href, text) => h("a", { href }, renderName(text));
export const renderEmptyState = (...children) => h("p.empty", children);

export function renderHeading(title, ...controls) {
  return h("div.heading", h("h1", renderName(title)), controls);
}

export function renderCard(title, ...content) {
  return h("section.card", { key: title, "aria-label": title }, h("h2", renderName(title)), content);
}

/** Renders pairs of a label and a value, omitting those that have no value. */
export function renderFields(pairs) {
  const presentPairs = pairs.filter(([, value]) => value != null && value !== false && value !== "");
  return h(
    "dl.fields",
    presentPairs.map(([label, value]) => h("div", { key: label }, h("dt", renderName(label)), h("dd", value))),
  );
}

/**
 * Renders a button, if the token may operate the node. `subject` distinguishes it from the same button in other
 * rows, and `key` does so where rows share a subject. See `Page.runAction`.
 */
export function renderActionButton(page, { label, subject, key = "", confirmation, run }) {
  const name = `${label} ${subject}`;
  const onclick = () => page.runAction({ name: name + key, label, confirmation, run });
  return (
    page.session.canOperate &&
    h("button", { onclick, "aria-label": name, "aria-disabled": page.poller.staleReason && "true" }, label)
  );
}

export function renderFilterInput(page, label) {
  const oninput = ({ target }) => page.saveState({ filter: target.value });
  const value = page.state.filter;
  return h("input.filter", { type: "search", "aria-label": label, placeholder: label, value, oninput });
}

/** Returns the items for which `getTexts(item)` contains every word of the page's filter. */
export function applyFilter(page, items, getTexts) {
  const foldCase = (text) => text.normalize().toLowerCase();
  const terms = foldCase(page.state.filter ?? "").split(/\s+/);
  return items.filter((item) => terms.every((term) => foldCase(getTexts(item).join(" ")).includes(term)));
}

/** Returns the first `maxCount` items, and a button that toggles the rest. */
export function limitItems(page, key, items, maxCount) {
  if (items.length <= maxCount) return [items, null];
  const showAll = page.state[`all ${key}`];
  const onclick = () => page.saveState({ [`all ${key}`]: !showAll });
  return [
    showAll ? items : items.slice(0, maxCount),
    h("button.more", { onclick }, showAll ? "Show fewer" : `Show all ${formatNumber(items.length)}`),
  ];
}
