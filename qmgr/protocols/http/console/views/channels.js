// The list of a node's channels, most severe first.

import { addSeverity, compareBySeverity } from "../severity.js";
import { h } from "../dom.js";
import { formatNumber } from "../format.js";
import { renderChannelTable } from "../components/channel-table.js";
import { renderFilterInput, applyFilter, renderHeading } from "../components/layout.js";

export const title = "Channels";

export async function loadData(get, page) {
  const channels = await get("channels");
  page.session.throughput.recordAllChannels(page.node, channels);
  return { channels: channels.map(addSeverity).sort(compareBySeverity) };
}

export function render({ status, channels }, page) {
  const stateCounts = Object.entries(status.channels)
    .sort()
    .map(([state, count]) => `${formatNumber(count)} ${state}`);
  const matchingChannels = applyFilter(page, channels, (channel) => [channel.name, channel.state, channel.reason]);
  return [
    renderHeading(title, h("span.note", stateCounts.join(" · ")), renderFilterInput(page, "Filter channels")),
    h(
      "section.card",
      renderChannelTable(page, matchingChannels, channels.length ? undefined : "This node has no channels."),
    ),
  ];
}
