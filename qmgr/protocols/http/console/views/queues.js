// The list of a node's queues.

import { h } from "../dom.js";
import { formatAge, compareNames, formatNumber, formatSize } from "../format.js";
import { renderBadge } from "../components/badge.js";
import { renderFilterInput, applyFilter, renderHeading, renderLink, renderName } from "../components/layout.js";
import { renderTable } from "../components/table.js";

const KIND_ORDER = ["local", "alias", "transmission"];

export const title = "Queues";

export async function loadData(get) {
  // Ages under 5 s are ignored, so that the transient backlog of each batch does not reorder the rows.
  const getBacklogAge = (queue) => (queue.oldest_age >= 5 ? queue.oldest_age : 0);
  const compareQueues = (a, b) =>
    KIND_ORDER.indexOf(a.kind) - KIND_ORDER.indexOf(b.kind) ||
    b.failed - a.failed ||
    getBacklogAge(b) - getBacklogAge(a) ||
    compareNames(a.name, b.name);
  return { queues: (await get("queues")).sort(compareQueues) };
}

export function render({ queues }, page) {
  const skipAliases = (renderCell) => (queue) => queue.kind !== "alias" && renderCell(queue);
  const columns = [
    [
      "Queue",
      (queue) =>
        queue.kind === "alias" ? renderName(queue.name) : renderLink(page.buildHref("queues", queue.name), queue.name),
      "name",
    ],
    [
      "Kind",
      (queue) => [getKindName(queue), queue.target && [" to ", renderName(queue.target)], renderWarnings(queue)],
      "text",
    ],
    [
      "Depth",
      skipAliases(
        (queue) => formatNumber(queue.depth) + (queue.max_depth == null ? "" : ` of ${formatNumber(queue.max_depth)}`),
      ),
      "number",
    ],
    ["Size", (queue) => queue.bytes > 0 && formatSize(queue.bytes), "number"],
    ["Oldest", (queue) => formatAge(queue.oldest_age), "number"],
    ["Processing", (queue) => queue.processing > 0 && formatNumber(queue.processing), "number"],
    ["Scheduled", (queue) => queue.scheduled > 0 && formatNumber(queue.scheduled), "number"],
    ["Consumers", (queue) => queue.kind === "local" && formatNumber(queue.consumers), "number"],
    [
      "Failed",
      (queue) =>
        queue.failed > 0 &&
        h(
          "a",
          { href: page.buildHref("queues", queue.name, { status: "failed" }) },
          renderBadge("warn", formatNumber(queue.failed)),
        ),
      "number",
    ],
  ];
  const rows = applyFilter(page, queues, (queue) => [queue.name, getKindName(queue), queue.target]);
  return [
    renderHeading(title, renderFilterInput(page, "Filter queues")),
    h("section.card", renderTable(page, { rows, columns, key: (queue) => `${queue.kind} ${queue.name}` })),
  ];
}

const getKindName = (queue) => (queue.declared ? "declared" : queue.kind);

function renderWarnings({ orphaned, put_inhibited, depth, max_depth }) {
  const labels = [
    orphaned && "not in the file",
    put_inhibited && "puts refused",
    max_depth != null && depth >= max_depth && "full",
  ];
  return labels.map((label) => label && [" ", renderBadge("warn", label)]);
}
