// The confirmation dialog before an action, and the notification after it.

import { h, patchChildren } from "./dom.js";
import { truncateText } from "./format.js";
import { renderIcon } from "./components/badge.js";

/** Applies to a success. An error stays until it is dismissed. */
const NOTIFICATION_DURATION_MS = 6000;
let dismissTimer;

/** Opens a modal dialog, and resolves to whether the operator chose the button with `label`. */
export function confirmAction(confirmation, label) {
  const dialog = document.getElementById("confirm-dialog");
  const buttons = [h("button", { value: "", autofocus: true }, "Go back"), h("button.danger", { value: "yes" }, label)];
  patchChildren(dialog, [
    h("form", { method: "dialog" }, h("p", { id: "confirm-text" }, confirmation), h("div.actions", buttons)),
  ]);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}

/** Shows `text` in place of any current notification. */
export function showNotification(text, severity = "ok") {
  clearTimeout(dismissTimer);
  const closeButton = h("button", { onclick: dismissNotification }, "Dismiss");
  patchChildren(document.getElementById("notifications"), [
    h("div.notification", { class: severity }, renderIcon(severity), h("p", truncateText(text, 600)), closeButton),
  ]);
  if (severity === "ok") dismissTimer = setTimeout(dismissNotification, NOTIFICATION_DURATION_MS);
}

export function dismissNotification() {
  patchChildren(document.getElementById("notifications"), []);
}
