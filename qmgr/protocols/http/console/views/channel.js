// One channel: its state and the reason for it, its transitions, throughput and settings.

import { ApiError, encodePath } from "../api.js";
import { addSeverity, getStateSeverity, isSendingEnd } from "../severity.js";
import { h } from "../dom.js";
import {
  formatAge,
  formatInterval,
  formatCount,
  truncateText,
  formatDuration,
  formatDateTime,
  formatNumber,
  formatSize,
} from "../format.js";
import { renderBadge } from "../components/badge.js";
import { renderChannelButton, renderStartStopButton } from "../components/channel-table.js";
import {
  renderActionButton,
  renderCard,
  renderEmptyState,
  renderFields,
  limitItems,
  renderHeading,
  renderLink,
} from "../components/layout.js";
import { renderPlot } from "../components/plot.js";
import { renderProblemList } from "../components/problems.js";
import { renderTimeline } from "../components/timeline.js";

const MAX_TRANSITIONS = 10;

export const title = "Channel";

export async function loadData(get, page) {
  const channel = (await get(encodePath`channels/${page.name}`)).find(
    (candidate) => candidate.name === page.name.normalize(),
  );
  if (!channel) throw new ApiError("not_found", `There is no channel ${page.name} on ${page.node}.`);
  page.session.throughput.recordChannels(page.node, [channel]);
  return { channel };
}

export function render({ status, channel }, page) {
  // A 0.1.0 node has no facts, and lists the same conditions as problems.
  const problems = channel.severity
    ? channel.facts
    : status.problems.filter((problem) => problem.subject === channel.name);
  const lines = [
    {
      label: isSendingEnd(channel) ? "Sent" : "Received",
      intervals: page.session.throughput.getRates(page.node, "channel", channel.name),
    },
  ];
  return [
    renderHeading(
      channel.name,
      renderBadge(addSeverity(channel).severity, channel.state),
      h("div.actions", renderButtons(page, channel)),
    ),
    problems.length > 0 && renderCard("Problems", renderProblemList(page, problems, { on: page.on }, 10)),
    renderCard("Throughput", h("div.two-columns", renderPlot(lines, "messages"), renderPlot(lines, "bytes"))),
    h(
      "div.two-columns",
      h(
        "div.stack",
        renderCard("Now", renderState(page, channel)),
        renderCard("Settings", renderSettings(channel.settings)),
      ),
      renderCard("History", renderHistory(page, channel.transitions)),
    ),
  ];
}

function renderButtons(page, channel) {
  const { name, state, gaps } = channel;
  const pingChannel = async () => {
    const [{ round_trip, error }] = await page.sendRequest("POST", encodePath`channels/${name}/ping`);
    if (error) throw new Error(`${name}: ${error}`);
    return `${channel.peer} replied in ${formatNumber(round_trip * 1000)}ms.`;
  };
  // An end that does not dial can ping only over an open connection.
  const canPing = Boolean(channel.address) || ["running", "paused", "stopping"].includes(state);
  const resetConfirmation =
    gaps.length > 0 && `Reset ${name}? That clears its gaps, so first put their messages again from their source.`;
  return [
    canPing && renderActionButton(page, { label: "Ping", subject: name, run: pingChannel }),
    renderChannelButton(page, name, "Reset", "reset", resetConfirmation),
    state === "stopping" &&
      !page.isRouteToManager(channel) &&
      renderChannelButton(page, name, "Force stop", "stop", `Stop ${name} without waiting for its peer?`, {
        force: true,
      }),
    renderStartStopButton(page, channel),
  ];
}

function renderState(page, channel) {
  return renderFields([
    ["Reason", truncateText(channel.reason, 2000)],
    ["Since", `${formatDateTime(channel.since)} (${page.formatElapsed(channel.since)})`],
    ["Failed attempts", channel.attempts > 0 && formatNumber(channel.attempts)],
    ["Next attempt", channel.next_retry && `in ${formatInterval(page.poller.updatedAt, channel.next_retry)}`],
    ["Waiting", isSendingEnd(channel) && formatCount(channel.pending, "message")],
    ["Oldest", formatAge(channel.oldest_age)],
    [
      "Held back",
      channel.held.length > 0 &&
        channel.held.map((subqueue) =>
          h("p", `${subqueue.destination}, priority ${subqueue.priority}: ${truncateText(subqueue.reason)}`),
        ),
    ],
    ["Carried", `${formatCount(channel.messages, "message")}, ${formatSize(channel.bytes)}, since the node started`],
    ["Last connected", channel.last_connected ? formatDateTime(channel.last_connected) : "not since the node started"],
    ["Type", channel.type],
    ["Peer", renderLink(page.buildHref("nodes", channel.peer), channel.peer)],
    ["Dials", channel.address],
    ["Addresses", channel.addresses?.length > 1 ? channel.addresses.join(", ") : null],
    ["Transmission queue", channel.xmitq && renderLink(page.buildHref("queues", channel.xmitq), channel.xmitq)],
  ]);
}

function renderSettings({ retry_limit, max_rate, compression, ...durations }) {
  return renderFields([
    ...Object.entries(durations).map(([key, seconds]) => [key, seconds ? formatDuration(seconds) : "never"]),
    ["retry_limit", retry_limit ?? "none"],
    ["max_rate", max_rate ? `${formatSize(max_rate)}/s` : "none"],
    ["compression", compression],
  ]);
}

function renderHistory(page, transitions) {
  if (!transitions.length) return renderEmptyState("Its state has not changed since the node started.");
  const [recentTransitions, moreButton] = limitItems(page, "history", transitions.toReversed(), MAX_TRANSITIONS);
  const toTimelineEvent = ({ at, state, reason }) => ({
    severity: getStateSeverity(state),
    title: state,
    at,
    description: truncateText(reason, 600),
  });
  return [renderTimeline(recentTransitions.map(toTimelineEvent)), moreButton];
}
