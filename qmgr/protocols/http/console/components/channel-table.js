// The table of channels, and the buttons that control a channel.

import { encodePath } from "../api.js";
import { formatAge, truncateText, formatNumber } from "../format.js";
import { renderBadge } from "./badge.js";
import { renderActionButton, renderLink } from "./layout.js";
import { renderTable } from "./table.js";

/** `channels` are results of `addSeverity`. */
export function renderChannelTable(page, channels, emptyText) {
  const columns = [
    ["Channel", (channel) => renderLink(page.buildHref("channels", channel.name), channel.name), "name"],
    ["State", (channel) => renderBadge(channel.severity, channel.state)],
    ["For", (channel) => page.formatElapsed(channel.since), "number"],
    ["Waiting", (channel) => channel.pending > 0 && formatNumber(channel.pending), "number"],
    ["Oldest", (channel) => formatAge(channel.oldest_age), "number"],
    ["Reason", (channel) => truncateText(channel.reason), "text"],
    ["Actions", (channel) => renderStartStopButton(page, channel), "buttons"],
  ];
  return renderTable(page, { rows: channels, columns, emptyText });
}

export function renderStartStopButton(page, channel) {
  const { name, state } = channel;
  if (state === "stopped") return renderChannelButton(page, name, "Start", "start");
  if (state === "stopping" || page.isRouteToManager(channel)) return null;
  return renderChannelButton(
    page,
    name,
    "Stop",
    "stop",
    `Stop ${name} on ${page.node}? Its messages wait until someone starts it again.`,
  );
}

/** Renders a button that posts to `channels/NAME/VERB`. */
export function renderChannelButton(page, name, label, verb, confirmation, query) {
  const run = async () => {
    const [channel] = await page.sendRequest("POST", encodePath`channels/${name}/${verb}`, { query });
    return verb === "start" ? `Started ${name}.` : `${name} is ${channel.state}.`;
  };
  return renderActionButton(page, { label, subject: name, confirmation, run });
}
