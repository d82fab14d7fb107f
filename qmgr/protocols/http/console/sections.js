// Maps URL sections to views. A view exports `title`, `render(data, page)` and usually
// `loadData(get, page, status)`. It may export `getBadgeCount(status)` for its tab, and `isLocalOnly` if `on=` does not
// apply. Data that it does not refresh has the field `asOf`. Data with `isPartial` is displayed, and
// `loadData` is called again at once.

import * as audit from "./views/audit.js";
import * as bridges from "./views/bridges.js";
import * as channel from "./views/channel.js";
import * as channels from "./views/channels.js";
import * as clients from "./views/clients.js";
import * as failed from "./views/failed.js";
import * as message from "./views/message.js";
import * as node from "./views/node.js";
import * as objects from "./views/objects.js";
import * as overview from "./views/overview.js";
import * as queue from "./views/queue.js";
import * as queues from "./views/queues.js";
import * as routes from "./views/routes.js";
import * as search from "./views/search.js";
import * as trace from "./views/trace.js";

/** The sections whose requests a 0.1.0 node refuses. */
export const SECTIONS_SINCE_0_2_0 = new Set(["clients", "objects", "search", "audit"]);

/** A section with a `list` view has a tab. Its `detail` view shows one named item. */
export const SECTIONS = new Map([
  ["", { list: overview }],
  ["channels", { list: channels, detail: channel }],
  ["queues", { list: queues, detail: queue }],
  ["failed", { list: failed }],
  ["routes", { list: routes }],
  ["clients", { list: clients }],
  ["objects", { list: objects }],
  ["bridges", { list: bridges }],
  ["search", { list: search }],
  ["trace", { list: trace, detail: trace }],
  ["audit", { list: audit }],
  ["nodes", { detail: node }],
  ["messages", { detail: message }],
]);

export function findView({ section, name }) {
  return SECTIONS.get(section)?.[name ? "detail" : "list"] ?? overview;
}
