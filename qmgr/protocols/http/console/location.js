// Builds and parses the URL fragment. "#/channels/HQ.TO.SHOP1?on=SHOP1" has a section, a name and parameters.

import { buildQuery } from "./api.js";

/** Maps the sections of earlier releases to their current names. */
const SECTION_ALIASES = new Map([["kafka", "bridges"]]);

export function buildHref(section, name, params = {}) {
  const query = String(buildQuery(params));
  return `#/${section}${name ? `/${encodeURIComponent(name.toWellFormed())}` : ""}${query && `?${query}`}`;
}

export function parseLocation() {
  const [, section, name, query] = location.hash.match(/^#?\/?([^/?]*)\/?([^?]*)\??(.*)$/s);
  // Unlike decodeURIComponent, URLSearchParams does not throw on a malformed escape.
  const decodedName = new URLSearchParams(`name=${name.replace(/[+&]/g, encodeURIComponent)}`).get("name");
  return {
    section: SECTION_ALIASES.get(section) ?? section,
    name: decodedName,
    params: Object.fromEntries([...new URLSearchParams(query)].filter(([, value]) => value)),
  };
}
