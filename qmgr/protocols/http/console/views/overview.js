// A node's overview: its totals, instances, problems, throughput and peers.

import { listPeers } from "../severity.js";
import { h } from "../dom.js";
import { formatNumber, formatSize } from "../format.js";
import { renderIcon } from "../components/badge.js";
import { renderFleet } from "../components/fleet.js";
import { renderInstances } from "../components/instances.js";
import { renderCard, renderHeading } from "../components/layout.js";
import { renderPlot } from "../components/plot.js";
import { renderProblemList } from "../components/problems.js";

const MAX_PROBLEMS = 3;

export const title = "Overview";
export const getBadgeCount = (status) => status.problems.length;

export async function loadData(get, page, status) {
  const channels = await get("channels");
  page.session.throughput.recordAllChannels(page.node, channels);
  return {
    channels,
    reports: page.isManager ? (await get("nodes")).nodes : undefined,
    haStatus: status.highly_available ? await get("ha") : undefined,
  };
}

export function render({ status, channels, reports, haStatus }, page) {
  const { throughput } = page.session;
  const nodeInfo = {
    on: page.on,
    channels: channels.map((channel) => channel.name),
    bridges: status.parts.map((component) => component.name),
  };
  const lines = [
    { label: "Sent", intervals: throughput.getRates(page.node, "out") },
    { label: "Received", intervals: throughput.getRates(page.node, "in") },
  ];
  const subtitle = `qmgr ${status.version} · up ${page.formatElapsed(status.started)} · ${formatSize(status.used_bytes)} used, ${formatSize(status.free_bytes)} free`;
  return [
    renderHeading(status.node, h("span.note", subtitle)),
    renderStats(page, status, channels, reports),
    haStatus && renderCard("Instances", renderInstances(page, haStatus)),
    h(
      "div.overview",
      renderCard("Problems", renderProblemList(page, status.problems, nodeInfo, MAX_PROBLEMS)),
      renderCard(reports ? "Fleet" : "Neighbours", renderFleet(page, listPeers(status, channels))),
      renderCard("Throughput", renderPlot(lines, "messages")),
    ),
  ];
}

function renderStats(page, status, channels, reports) {
  const localFailedCount = status.failed + status.dead;
  const fleetFailedCount = (reports ?? []).reduce((sum, report) => sum + report.failed + report.dead, 0);
  const renderStat = (section, label, value, suffix, isWarning) =>
    h(
      "a.stat",
      { href: page.buildHref(section) },
      h("span", label),
      h("b", isWarning && renderIcon("warn"), formatNumber(value), suffix && h("small", suffix)),
    );
  return h(
    "div.stats",
    renderStat("channels", "Channels running", status.channels.running ?? 0, `of ${formatNumber(channels.length)}`),
    renderStat("queues", "Waiting to be sent", status.waiting),
    renderStat("queues", "In local queues", status.depth),
    renderStat(
      "failed",
      "Failed or dead",
      localFailedCount + fleetFailedCount,
      fleetFailedCount > 0 && "in the fleet",
      localFailedCount + fleetFailedCount > 0,
    ),
  );
}
