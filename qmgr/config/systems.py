"""The [systems], [classes] and [[routes]] sections."""

from collections.abc import Collection
from typing import Any, Final

from qmgr.config import names, readers
from qmgr.config.model import MessageClass, Route, System, get_class_key
from qmgr.config.readers import InvalidKey, Key
from qmgr.errors import BadRequest


def _read_company(value: object) -> str:
    if "/" in (company := readers.read_name(value)):
        raise BadRequest(f"Invalid company {company!r}: its name cannot contain '/'.")
    return company


def _check_class_name(name: str) -> str:
    if name.count("/") > 1 or not all(part and part == part.strip() for part in name.split("/")):
        raise BadRequest('A class is named "order", or "company/order" if it is not the default company\'s.')
    return names.check_name(name)


SYSTEM_FIELDS: Final[readers.Fields] = {
    "node": readers.read_text,
    "company": _read_company,
    "groups": readers.create_list_reader(readers.read_name),
}
CLASS_FIELDS: Final[readers.Fields] = {
    "priority": readers.create_integer_reader(0, 9),
    "expiry": readers.read_duration,
    "supersede": readers.read_boolean,
}
ROUTE_FIELDS: Final[readers.Fields] = {
    "class": readers.read_text,
    "source": readers.read_text,
    "destination": readers.read_text,
}


class SystemCatalog:
    """The systems, groups and classes of a file, against which routes and bridges are checked."""

    def __init__(self, systems: dict[str, Any], classes: dict[str, Any], nodes: Collection[str]) -> None:
        self.systems: dict[str, System] = {}
        self.groups: dict[str, list[str]] = {}
        self.classes: dict[str, MessageClass] = {}
        self._companies: dict[str, set[str]] = {}
        for name, raw_table, key in readers.iter_named_tables(systems, ("systems",), names.check_queue_name):
            system = self.systems[name] = System(
                name=name, **readers.read_table(raw_table, key, SYSTEM_FIELDS, ["node"])
            )
            readers.require_known("node", system.node, nodes, (*key, "node"))
            self._companies[name] = {system.company}
            for group in system.groups:
                if group in systems:
                    raise InvalidKey((*key, "groups"), f"{group} is a system, so a group cannot have that name too.")
                self.groups.setdefault(group, []).append(name)
                self._companies.setdefault(group, set()).add(system.company)
        for name, raw_table, key in readers.iter_named_tables(classes, ("classes",), _check_class_name):
            company, _, short_name = name.rpartition("/")
            self.classes[name] = MessageClass(
                name=short_name, company=company, **readers.read_table(raw_table, key, CLASS_FIELDS)
            )

    def get_companies(self, endpoint: str, key: Key) -> set[str]:
        """Return the companies of the system or group `endpoint`. Raises `InvalidKey` at `key` if it is unknown."""
        readers.require_known("system or group", endpoint, self._companies, key)
        return self._companies[endpoint]

    def resolve_class(self, name: str, source: str, key: Key, source_field: str) -> str:
        """Return the key of the class that `source` calls `name`. Raises `InvalidKey`."""
        companies = self.get_companies(source, (*key, source_field))
        if "/" not in name and len(companies) == 1:
            name = get_class_key(next(iter(companies)), name)
        readers.require_known("class", name, self.classes, (*key, "class"))
        self._require_company(source, name, (*key, source_field))
        return name

    def read_routes(self, routes: list[Any]) -> tuple[Route, ...]:
        """Return the routes of the [[routes]] array. Raises `InvalidKey`."""
        parsed_routes = []
        for index, raw_table in enumerate(routes):
            key = ("routes", index)
            route = readers.read_table(raw_table, key, ROUTE_FIELDS, ROUTE_FIELDS)
            message_class = self.resolve_class(route["class"], route["source"], key, "source")
            self._require_company(route["destination"], message_class, (*key, "destination"))
            parsed_routes.append(Route(message_class, route["source"], route["destination"]))
        return tuple(parsed_routes)

    def _require_company(self, endpoint: str, message_class: str, key: Key) -> None:
        company = self.classes[message_class].company
        if company not in self.get_companies(endpoint, key):
            owner = f"the company {company}" if company else "the default company"
            raise InvalidKey(
                key, f"The class {message_class} is of {owner}, and {endpoint} is not. No route crosses companies."
            )
