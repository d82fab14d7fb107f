// A progress bar with a label.

import { h } from "../dom.js";

/** Without `value`, the bar is indeterminate. */
export function renderProgress(label, value, max) {
  return h("label.progress", h("span", label), h("progress", { value, max }));
}
