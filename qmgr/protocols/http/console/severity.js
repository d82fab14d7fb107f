// Orders the severities that the node assigns to channels and peers, and assigns one to each message status. A severity
// has a colour and an icon.

import { compareNames, formatNumber } from "./format.js";

/** From the most severe to the least. */
export const SEVERITIES = ["bad", "stopped", "warn", "busy", "idle", "ok"];
const SEVERITY_BY_STATE = { running: "ok", retrying: "bad", stopped: "stopped", paused: "warn", inactive: "idle" };

const getRank = (severity) => SEVERITIES.indexOf(severity);
export const needsAttention = (severity) => getRank(severity) <= getRank("warn");
export const isSendingEnd = (channel) => channel.type === "sender" || channel.type === "server";
/** Orders by severity. Items that need attention are then ordered by the age and size of their backlog. */
export const compareBySeverity = (a, b) =>
  getRank(a.severity) - getRank(b.severity) ||
  (needsAttention(a.severity) ? b.age - a.age || b.count - a.count : 0) ||
  compareNames(a.name, b.name);

export const getStateSeverity = (state) => SEVERITY_BY_STATE[state] ?? "busy";

/** Returns `channel` with the fields that `compareBySeverity` reads. A 0.1.0 node sends no severity. */
export function addSeverity(channel) {
  const severity = channel.severity ?? getStateSeverity(channel.state);
  return { ...channel, severity, age: channel.oldest_age ?? 0, count: channel.pending };
}

export function getStatusSeverity(status) {
  return (
    { error: "bad", no_handler: "bad", cancelled: "stopped", processed: "ok", awaiting_send: "warn" }[status] ?? "busy"
  );
}

/** Returns the peers of `status`, each with its `channels`. A 0.1.0 node lists none, so their health is unknown. */
export function listPeers(status, channels) {
  const channelsByPeer = Map.groupBy(channels.map(addSeverity), (channel) => channel.peer);
  const peers = status.peers.length
    ? status.peers
    : [...channelsByPeer.keys()].map((name) => ({ name, severity: "idle", summary: ["health unknown"], facts: [] }));
  return peers.map((peer) => ({
    ...peer,
    channels: (channelsByPeer.get(peer.name) ?? []).sort(compareBySeverity),
    summaries: peer.waiting ? [...peer.summary, `${formatNumber(peer.waiting)} waiting`] : peer.summary,
  }));
}
