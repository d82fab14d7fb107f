// A vertical list of events in time order.

import { h } from "../dom.js";
import { formatDateTime } from "../format.js";
import { renderIcon } from "./badge.js";

/**
 * An event has a `severity` and a `title`, and optionally a time `at`, a `note` on that time, a `description` and
 * a `key`.
 */
export function renderTimeline(events) {
  const renderEvent = ({ key, severity, title, at, note, description }) =>
    h(
      "li",
      { key, class: severity },
      renderIcon(severity),
      h("b", title),
      at && h("time", { datetime: at }, formatDateTime(at), note && ` (${note})`),
      description && h("p", description),
    );
  return h("ol.timeline", events.map(renderEvent));
}
