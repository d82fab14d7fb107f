// The route table in this node's network file, with the form that edits it.

import { encodePath } from "../api.js";
import { h } from "../dom.js";
import { formatCount } from "../format.js";
import {
  renderActionButton,
  renderCard,
  renderFilterInput,
  applyFilter,
  renderHeading,
  renderName,
} from "../components/layout.js";
import { renderTable } from "../components/table.js";

const MAX_LISTED_EDITS = 10;

export const title = "Routes";
export const isLocalOnly = true;

const getRoutePath = (route) => encodePath`routes/${route.class}/${route.source}/${route.destination}`;
const describeRoute = (route) => `${route.class} from ${route.source} to ${route.destination}`;

export async function loadData(get) {
  return { routes: await get("routes") };
}

export function render({ routes }, page) {
  const { managed_by } = page.session.configSummary;
  const isEditable = !managed_by || page.isManager;
  const renderRouteEnd = (text, systemCount) => [
    renderName(text),
    systemCount !== 1 && h("span.note", ` ${formatCount(systemCount, "system")}`),
  ];
  const columns = [
    ["Class", (route) => renderName(route.class), "name"],
    ["Source", (route) => renderRouteEnd(route.source, route.sources), "text"],
    ["Destination", (route) => renderRouteEnd(route.destination, route.destinations), "text"],
    ["Priority", (route) => route.priority, "number"],
    isEditable && ["Actions", (route) => renderRemoveButton(page, route), "buttons"],
  ].filter(Boolean);
  const rows = applyFilter(page, routes, (route) => [route.class, route.source, route.destination]);
  const key = (route) => JSON.stringify([route.class, route.source, route.destination]);
  return [
    renderHeading(
      title,
      !isEditable && h("span.note", "They are changed on ", renderName(managed_by), "."),
      renderFilterInput(page, "Filter routes"),
    ),
    isEditable && page.session.canOperate && renderCard("Add a route", renderAddForm(page)),
    h(
      "section.card",
      renderTable(page, {
        rows,
        columns,
        key,
        emptyText: routes.length ? undefined : "There are no routes, so published messages have no destination.",
      }),
    ),
  ];
}

/**
 * Sends the edit. The node then applies the whole saved file, so this resolves to a sentence that names the file's
 * other edits, if it has any, and to whether the edit left the file unchanged.
 */
async function editRoute(page, method, route) {
  const before = await page.sendRequest("GET", "config/edits");
  await page.sendRequest(method, getRoutePath(route));
  const after = await page.sendRequest("GET", "config/edits");
  const isPushed = after.push !== before.push;
  const edits = [...new Set([...before.unapplied, ...(isPushed ? before.unpushed : [])])];
  const omittedCount = edits.length - MAX_LISTED_EDITS;
  const editsText = edits.slice(0, MAX_LISTED_EDITS).join(", ") + (omittedCount > 0 ? ` and ${omittedCount} more` : "");
  const verb = isPushed ? "applied and pushed" : "applied";
  return {
    isUnchanged: after.digest === before.digest,
    otherEditsText: edits.length ? ` This also ${verb} other edits that were saved in the file: ${editsText}.` : "",
  };
}

function renderRemoveButton(page, route) {
  const run = async () => {
    const { otherEditsText } = await editRoute(page, "DELETE", route);
    return `Removed the route of ${describeRoute(route)}.${otherEditsText}`;
  };
  const confirmation = `Remove the route of ${describeRoute(route)}? New messages will no longer use it.`;
  return renderActionButton(page, { label: "Remove", subject: describeRoute(route), confirmation, run });
}

function renderAddForm(page) {
  const { classes, ends } = page.session.configSummary;
  const onsubmit = (event) => {
    event.preventDefault();
    const route = Object.fromEntries([...new FormData(event.target)].map(([key, value]) => [key, value.trim()]));
    const run = async () => {
      const { isUnchanged, otherEditsText } = await editRoute(page, "PUT", route);
      event.target.reset();
      const description = `route of ${describeRoute(route)}`;
      return (isUnchanged ? `The ${description} is already there.` : `Added the ${description}.`) + otherEditsText;
    };
    page.runAction({ name: "add", run });
  };
  const renderInput = (label, list) =>
    h(
      "label",
      label,
      h("input", {
        name: label.toLowerCase(),
        list,
        required: true,
        pattern: ".*\\S.*",
        autocomplete: "off",
        autocapitalize: "off",
      }),
    );
  const renderDatalist = (id, names) =>
    h(
      "datalist",
      { id },
      names.map((value) => h("option", { key: value, value })),
    );
  const scopeText = page.isManager ? "and is pushed to the whole fleet" : "alone";
  return [
    h(
      "form.row",
      { onsubmit },
      renderInput("Class", "classes"),
      renderInput("Source", "ends"),
      renderInput("Destination", "ends"),
      h("button.primary", { "aria-disabled": page.poller.staleReason && "true" }, "Add route"),
      renderDatalist("classes", classes),
      renderDatalist("ends", ends),
    ),
    h("p.note", `An end is a system or a group. A change is written to the network file of ${page.node} ${scopeText}.`),
  ];
}
