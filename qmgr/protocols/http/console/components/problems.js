// Lists a node's problems, each with its suggested command and a link to the relevant page.

import { h } from "../dom.js";
import { truncateText } from "../format.js";
import { renderBadge } from "./badge.js";
import { limitItems, renderLink, renderName } from "./layout.js";

// Operators paste the command into a shell, so the pattern accepts only plain and quoted words, whatever names the
// text contains. A command that ends in a full stop is part of a sentence, and is displayed as text.
const COMMAND_PATTERN = /^(.*?: )(qmgr(?: (?:[\w@%+=:,./-]|'[^'\n]*'|"'")+(?<!\.))+)$/s;
/**
 * These commands act on the node that has the problem. The others, such as `tls` and `config`, run on the manager.
 */
const NODE_COMMAND_PATTERN =
  /^qmgr (?=(?:status|channel|queue|message|incident|trace|reload|kafka|files|sql|exchange|binding|connection|consumer|token|audit)\b)/;

/** The node has already said where the command that follows must be run. */
const LOCATED_PATTERN = /At \S+, run: $/;

const quoteForShell = (word) => (/^[\w.-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`);
const addOnOption = (command, on) =>
  on ? command.replace(NODE_COMMAND_PATTERN, () => `qmgr --on ${quoteForShell(on)} `) : command;

/** Lists the facts of a peer's health. Their commands are complete, and their subjects may be on other nodes. */
export function renderFactList(page, facts, maxCount) {
  return renderItems(page, "facts", facts, maxCount, (subject, description, command) => ({ description, command }));
}

/**
 * `nodeInfo` has the node's `on` and, where they are known, the names of its `channels` and `bridges`. With its
 * `isUnreachable`, commands are advised for the node's own machine, and nothing links to its pages.
 */
export function renderProblemList(page, problems, nodeInfo, maxCount) {
  if (!problems.length) return h("p", renderBadge("ok", "None on this node"));
  return renderItems(page, "problems", problems, maxCount, (subject, description, command) => {
    const target = !nodeInfo.isUnreachable && findProblemHref(page, subject, command ?? "", nodeInfo);
    if (!command || LOCATED_PATTERN.test(description)) return { target, description, command };
    const remoteCommand = addOnOption(command, nodeInfo.on);
    return nodeInfo.isUnreachable && remoteCommand !== command
      ? { description: `${description.trimEnd().slice(0, -1)} (at ${nodeInfo.on}):`, command }
      : { target, description, command: remoteCommand };
  });
}

/** `adaptItem` returns an item's `description`, its `command` and the `target` of its subject's link. */
function renderItems(page, key, problems, maxCount, adaptItem) {
  const [visibleProblems, moreButton] = limitItems(page, key, problems, maxCount);
  const countBySubject = new Map();
  const items = visibleProblems.map(({ subject, text }) => {
    const [, prefix = text, suffix] = text.match(COMMAND_PATTERN) ?? [];
    const { target, description, command } = adaptItem(subject, prefix, suffix);
    countBySubject.set(subject, (countBySubject.get(subject) ?? 0) + 1);
    return h(
      "li",
      { key: `${countBySubject.get(subject)} ${subject}` },
      h("b", target ? renderLink(target, subject) : renderName(subject)),
      h("p", truncateText(description, 700)),
      command && h("div", h("code", command)),
    );
  });
  return [h("ul.problems", items), moreButton];
}

function findProblemHref(page, subject, command, { on, channels = [], bridges = [] }) {
  if (command.startsWith("qmgr message list")) return page.buildHref("queues", subject, { on, status: "failed" });
  if (/^qmgr queue (browse|move)/.test(command)) return page.buildHref("queues", subject, { on });
  if (command.startsWith("qmgr channel") || channels.includes(subject))
    return page.buildHref("channels", subject, { on });
  return bridges.includes(subject) && page.buildHref("bridges", null, { on });
}
