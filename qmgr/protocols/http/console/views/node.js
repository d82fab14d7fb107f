// One peer: its health, this node's channels to it, and its last report.

import { ApiError } from "../api.js";
import { listPeers } from "../severity.js";
import { h } from "../dom.js";
import { formatAge, formatCount, formatDateTime, formatNumber, formatSize } from "../format.js";
import { renderBadge } from "../components/badge.js";
import { renderChannelTable } from "../components/channel-table.js";
import { renderCard, renderEmptyState, renderFields, renderHeading, renderName } from "../components/layout.js";
import { renderFactList, renderProblemList } from "../components/problems.js";

export const title = "Node";

export async function loadData(get, page, status) {
  const channels = await get("channels");
  page.session.throughput.recordAllChannels(page.node, channels);
  const peer = listPeers(status, channels).find((item) => item.name === page.name);
  if (!peer) throw new ApiError("not_found", `${page.node} has no channel to a node called ${page.name}.`);
  const report = page.isManager ? (await get("nodes")).nodes.find((item) => item.name === page.name) : undefined;
  return { peer, report };
}

export function render({ peer, report }, page) {
  const renderRemoteLink = (section, label) =>
    h("a.button", { href: page.buildHref(section, null, { on: peer.name }) }, label);
  return [
    renderHeading(
      peer.name,
      renderBadge(peer.severity, peer.summaries.join(", ")),
      report &&
        peer.accepts_commands &&
        h(
          "div.actions",
          renderRemoteLink("", ["Open ", renderName(peer.name)]),
          renderRemoteLink("failed", "Its failed messages"),
        ),
    ),
    peer.facts.length > 0 && renderCard("Health", renderFactList(page, peer.facts, 20)),
    renderCard(
      `Channels on ${page.node}`,
      renderChannelTable(page, peer.channels, "None: its traffic passes through another node."),
    ),
    report &&
      h(
        "div.two-columns",
        renderCard("Last report", renderReport(page, report)),
        renderCard(
          "Problems in that report",
          report.reported_at
            ? renderProblemList(page, report.problems, { on: peer.name, isUnreachable: !peer.accepts_commands }, 10)
            : renderEmptyState("It has never reported."),
        ),
      ),
  ];
}

function renderReport(page, report) {
  const formatAgo = (time) => (time ? `${page.formatElapsed(time)} ago` : "never");
  const formatBacklog = (item) =>
    item &&
    `${formatCount(item.count, "message")}${item.count ? `, the oldest for ${formatAge(item.oldest_age ?? 0)}` : ""}`;
  const formatIfKnown = (value, format) => value != null && format(value);
  return renderFields([
    ["Seen", report.connected ? "now" : formatAgo(report.last_seen)],
    ["Reported", formatAgo(report.reported_at)],
    ["Waiting for it", formatBacklog(report.to_node)],
    ["Waiting on it", formatBacklog(report.from_node) ?? "unknown"],
    ["At its last report", !report.from_node && formatBacklog(report.reported_from_node)],
    ["Longest wait for a consumer", report.local_oldest_age > 0 && formatAge(report.local_oldest_age)],
    ["Failed", formatIfKnown(report.failed, formatNumber)],
    ["Dead", formatIfKnown(report.dead, formatNumber)],
    ["May be lost", report.gaps > 0 && formatNumber(report.gaps)],
    ["Free space", formatIfKnown(report.free_bytes, formatSize)],
    ["Version", report.version],
    ["Network file", [report.config_state, report.config_reason].filter(Boolean).join(": ")],
    ["Certificate expires", formatIfKnown(report.certificate_expires, formatDateTime)],
  ]);
}
