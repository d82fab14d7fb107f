// Displays a severity by an icon and a label, as well as by colour.

import { h } from "../dom.js";

const CIRCLE_PATH = "M8 1a7 7 0 1 0 0 14A7 7 0 0 0 8 1Z";
const ICON_PATHS = {
  bad: "M3.5 1.4 8 5.9l4.5-4.5 2.1 2.1L10.1 8l4.5 4.5-2.1 2.1L8 10.1l-4.5 4.5-2.1-2.1L5.9 8 1.4 3.5Z",
  stopped: "M2 2h12v12H2Z",
  warn: "M8 .8 15.8 14.5H.2ZM7.1 5.5v4.7h1.8V5.5Zm0 5.8v1.8h1.8v-1.8Z",
  busy: `${CIRCLE_PATH}M8 3a5 5 0 0 1 0 10Z`,
  idle: `${CIRCLE_PATH}M8 3a5 5 0 1 1 0 10A5 5 0 0 1 8 3Z`,
  ok: "M6.2 10.2 13.2 3.2 15 5l-8.8 8.8L1 8.6l1.8-1.8Z",
};

export function renderIcon(severity) {
  return h(
    "svg.icon",
    { class: severity, viewBox: "0 0 16 16", "aria-hidden": "true" },
    h("path", { d: ICON_PATHS[severity] }),
  );
}

export function renderBadge(severity, label) {
  return h("span.badge", { class: severity }, renderIcon(severity), label);
}
