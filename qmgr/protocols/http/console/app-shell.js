// The layout around every view: the tabs, the signed-in token, and whether the data is current.

import { h } from "./dom.js";
import { formatCount, formatDuration, formatTime, truncateText, formatNumber } from "./format.js";
import { renderIcon } from "./components/badge.js";
import { renderName } from "./components/layout.js";
import { renderProgress } from "./components/progress.js";
import { buildHref } from "./location.js";
import { SECTIONS, SECTIONS_SINCE_0_2_0 } from "./sections.js";

export function renderAppShell(page, signOut) {
  const { poller, session } = page;
  return h(
    "div.app-shell",
    { key: "app-shell", class: poller.staleReason && "stale" },
    h(
      "header",
      h(
        "a.brand",
        { href: buildHref("") },
        h("img", { src: "console/icon.svg", alt: "" }),
        h("span", "qmgr"),
        renderName(session.configSummary.node),
      ),
      h(
        "nav",
        { "aria-label": "Sections" },
        [...SECTIONS].map(([section, { list }]) => list && renderTab(page, section, list)),
      ),
      h(
        "div.account",
        renderFreshness(poller),
        h("span.token", h("bdi", session.token.name), describeTokenLimits(session)),
        h("button", { onclick: signOut }, "Sign out"),
      ),
    ),
    page.on &&
      h(
        "p.remote-banner",
        h("span", "You are on ", h("b", renderName(page.on)), ", through ", h("bdi", session.configSummary.node), "."),
        h("a", { href: buildHref("nodes", page.on) }, "Its last report"),
        h("a", { href: buildHref("") }, "Back to the fleet"),
      ),
    poller.data && poller.progress && h("progress.refreshing", { "aria-label": `Refreshing from ${page.node}` }),
    h("div.stale-banner", { role: "alert" }, poller.staleReason && renderStaleBanner(page)),
    h(
      "main",
      {
        key: location.hash,
        tabindex: -1,
        "aria-busy": String(!poller.data && !poller.loadError && !poller.staleReason),
      },
      renderContent(page),
    ),
  );
}

function describeTokenLimits({ canOperate, canReadBodies }) {
  return !canOperate && (canReadBodies ? " (read only)" : " (read only, no bodies)");
}

function renderTab(page, section, view) {
  if (view.isLocalOnly && page.on) return null;
  if (SECTIONS_SINCE_0_2_0.has(section) && page.poller.data?.status.version === "0.1.0") return null;
  const count = page.poller.data && view.getBadgeCount?.(page.poller.data.status);
  const isCurrent = (SECTIONS.get(page.section)?.list ?? page.view) === view;
  return h(
    "a",
    { href: page.buildHref(section), "aria-current": isCurrent && "page" },
    view.title,
    count > 0 && h("span.count", formatNumber(count)),
  );
}

function renderFreshness({ staleReason, updatedAt, intervalSeconds, data }) {
  if (staleReason) return h("span.freshness.bad", renderIcon("bad"), "Not current");
  if (data?.asOf) return h("span.freshness.idle", `As of ${formatTime(data.asOf)}`);
  return (
    updatedAt &&
    h(
      "span.freshness.ok",
      { title: `Updated at ${formatTime(updatedAt)}, and every ${intervalSeconds}s` },
      renderIcon("ok"),
      "Live",
    )
  );
}

function renderStaleBanner({ poller: { staleReason, updatedAt, data }, node, session }) {
  const isRemoteFailure = ["slow", "timed_out", "unreachable"].includes(staleReason.code);
  const unresponsiveNode = isRemoteFailure ? node : session.configSummary.node;
  const statusText = staleReason.code === "slow" ? " is slow to respond." : " is not responding.";
  return h(
    "p",
    h("b", staleReason.code === "paused" ? "Refreshing." : [h("bdi", unresponsiveNode), statusText]),
    ` ${truncateText(staleReason.message, 500)} `,
    data && `The displayed data is from ${formatTime(updatedAt)}, and may be stale. `,
    "The console keeps retrying.",
  );
}

function renderContent(page) {
  const { data, loadError, staleReason, progress } = page.poller;
  if (data) return page.view.render(data, page);
  if (loadError)
    return h(
      "section.card",
      h("h1", "This cannot be shown"),
      h("p.error-message", { role: "alert" }, truncateText(loadError.message, 600)),
    );
  if (!progress) return !staleReason && h("p.empty", "Querying ", h("bdi", page.node), "…");
  const progressText = `${formatDuration(progress.elapsedSeconds)}, ${formatCount(progress.responseCount, "response")}`;
  return renderProgress(["Querying ", h("bdi", page.node), `: ${progressText} so far`]);
}
