// Displays a node's peers: as a diagram of channels if there are few, and as tiles if there are many.

import { isSendingEnd, needsAttention } from "../severity.js";
import { h } from "../dom.js";
import { formatNumber } from "../format.js";
import { renderBadge, renderIcon } from "./badge.js";
import { renderEmptyState, renderFilterInput, applyFilter, renderName } from "./layout.js";

const MAX_DIAGRAM_PEERS = 6;
/** This many of the most severe peers get a large tile, which includes their summaries. */
const MAX_LARGE_TILES = 12;
const SEVERITY_LABELS = {
  bad: "down",
  stopped: "stopped",
  warn: "to look at",
  busy: "changing state",
  idle: "idle",
  ok: "running",
};

export function renderFleet(page, peers) {
  if (!peers.length)
    return renderEmptyState("This node has no channels. Add another node to the network file, and they are derived.");
  return peers.length > MAX_DIAGRAM_PEERS ? renderTiles(page, peers) : renderDiagram(page, peers);
}

function renderDiagram(page, peers) {
  const renderSpoke = (peer) =>
    h(
      "div.spoke",
      { key: peer.name },
      h(
        "div.edges",
        peer.channels.toSorted((a, b) => isSendingEnd(b) - isSendingEnd(a)).map((channel) => renderEdge(page, channel)),
        !peer.channels.length && h("span.edge.idle.indirect", h("span", "through another node")),
      ),
      renderTile(page, peer, true, 0),
    );
  return h("div.diagram", h("div.hub", renderName(page.node)), h("div.spokes", peers.map(renderSpoke)));
}

function renderEdge(page, channel) {
  const { severity, state, pending } = channel;
  const label = pending ? `${state} (${formatNumber(pending)})` : state;
  const attributes = {
    href: page.buildHref("channels", channel.name),
    title: channel.name,
    "aria-label": `${channel.name}: ${label}`,
  };
  return h(
    "a.edge",
    { key: channel.name, class: `${severity} ${isSendingEnd(channel) ? "out" : "in"}`, ...attributes },
    renderBadge(severity, label),
  );
}

function renderTiles(page, peers) {
  const matchingPeers = applyFilter(page, peers, (peer) => [
    peer.name,
    SEVERITY_LABELS[peer.severity],
    ...peer.summaries,
  ]);
  const largePeers = new Set(matchingPeers.filter((peer) => needsAttention(peer.severity)).slice(0, MAX_LARGE_TILES));
  // All tiles are siblings, so that a tile keeps the focus when it changes group. Each group has one tab stop, and
  // the arrow keys reach its other tiles.
  const groups = [
    ...Map.groupBy(matchingPeers, (peer) => (needsAttention(peer.severity) ? "attention" : peer.severity)),
  ].map(([key, groupPeers]) => [
    h(
      "h3",
      { key },
      countBySeverity(groupPeers).map(([severity, count]) =>
        h("span", { key: severity }, renderIcon(severity), `${formatNumber(count)} ${SEVERITY_LABELS[severity]}`),
      ),
    ),
    groupPeers.map((peer, index) => renderTile(page, peer, largePeers.has(peer), index ? -1 : 0)),
  ]);
  const barSegments = countBySeverity(peers).map(([severity, count]) =>
    h("i", { key: severity, class: severity, style: `flex-grow: ${count}` }),
  );
  // The 95th percentile of the names' lengths, since names often differ only in their last characters.
  const nameLength = peers.map((peer) => peer.name.length).sort((a, b) => a - b)[Math.floor(peers.length * 0.95)];
  return [
    renderFilterInput(page, "Find a node"),
    h("div.severity-bar", { "aria-hidden": "true" }, barSegments),
    matchingPeers.length
      ? h("div.tiles", { style: `--name-length: ${nameLength}` }, groups)
      : renderEmptyState("No node matches."),
  ];
}

function countBySeverity(peers) {
  return [...Map.groupBy(peers, (peer) => peer.severity)].map(([severity, group]) => [severity, group.length]);
}

function renderTile(page, peer, isLarge, tabindex) {
  const label = `${peer.name}: ${peer.summaries.join(", ")}`;
  const attributes = { href: page.buildHref("nodes", peer.name), title: label, "aria-label": label, tabindex };
  return h(
    "a.tile",
    { key: peer.name, class: `${peer.severity}${isLarge ? " large" : ""}`, ...attributes },
    renderIcon(peer.severity),
    renderName(peer.name),
    isLarge &&
      h(
        "small",
        peer.summaries.map((summary) => h("span", summary)),
      ),
  );
}
