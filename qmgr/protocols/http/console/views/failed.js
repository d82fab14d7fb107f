// The queues that contain failed or dead-lettered messages, on this node and across a managed fleet.

import { h } from "../dom.js";
import { compareNames, formatNumber } from "../format.js";
import { renderBadge } from "../components/badge.js";
import { renderCard, renderHeading, renderLink } from "../components/layout.js";
import { DEAD } from "../components/message-actions.js";
import { renderTable } from "../components/table.js";

export const title = "Failed";
export const getBadgeCount = (status) => status.failed + status.dead;

export async function loadData(get, page) {
  const countFailed = (queue) => queue.failed + (queue.name === DEAD ? queue.depth : 0);
  const sortByTotal = (rows) =>
    rows.filter((row) => row.total).sort((a, b) => b.total - a.total || compareNames(a.name, b.name));
  return {
    queues: sortByTotal((await get("queues")).map((queue) => ({ name: queue.name, total: countFailed(queue) }))),
    nodes:
      page.isManager &&
      sortByTotal((await get("nodes")).nodes.map((node) => ({ ...node, total: node.failed + node.dead }))),
  };
}

export function render({ status, queues, nodes }, page) {
  const reachableNames = new Set(status.peers.filter((peer) => peer.accepts_commands).map((peer) => peer.name));
  const buildNodeHref = ({ name }) =>
    reachableNames.has(name) ? page.buildHref("failed", null, { on: name }) : page.buildHref("nodes", name);
  const queueColumns = [
    [
      "Queue",
      ({ name }) => renderLink(page.buildHref("queues", name, name === DEAD ? {} : { status: "failed" }), name),
      "name",
    ],
    ["Messages", (queue) => formatNumber(queue.total), "number"],
    [
      "Why",
      ({ name }) =>
        name === DEAD ? "They could not be delivered." : "A consumer failed or had no handler, or they were cancelled.",
      "text",
    ],
  ];
  const nodeColumns = [
    ["Node", (node) => renderLink(buildNodeHref(node), node.name), "name"],
    ["Failed", (node) => formatNumber(node.failed), "number"],
    ["Dead", (node) => formatNumber(node.dead), "number"],
    ["Reported", (node) => `${page.formatElapsed(node.reported_at)} ago`, "number"],
    [
      "Link",
      (node) => (node.connected ? renderBadge("ok", "connected") : renderBadge("idle", "not connected")),
      "text",
    ],
  ];
  return [
    renderHeading("Failed and dead messages", h("span.note", "They wait until someone retries or deletes them.")),
    renderCard(`On ${page.node}`, renderTable(page, { rows: queues, columns: queueColumns, emptyText: "None." })),
    nodes &&
      renderCard(
        "Elsewhere in the fleet",
        renderTable(page, { rows: nodes, columns: nodeColumns, emptyText: "None has been reported." }),
      ),
  ];
}
