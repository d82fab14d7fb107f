"""The route table."""

from pathlib import Path

import pytest

from qmgr.config import parse_network
from qmgr.errors import UnknownClass, UnknownSystem
from qmgr.routing import RouteTable

CONFIG = """
routes = [
  {class = "price", source = "erp", destination = "tills"},
  {class = "price", source = "erp", destination = "till1"},
  {class = "chat", source = "tills", destination = "tills"},
  {class = "chat", source = "erp", destination = "erp"},
  {class = "price", source = "books", destination = "tills"},
]
nodes.HQ = {}
[systems]
erp = {node = "HQ"}
till1 = {node = "HQ", groups = ["tills"]}
till2 = {node = "HQ", groups = ["tills", "north"]}
kiosk = {node = "HQ", groups = ["north"]}
books = {node = "HQ", company = "acme"}
stall = {node = "HQ", company = "acme", groups = ["tills"]}
[classes]
price = {priority = 7}
chat = {}
"acme/price" = {priority = 1}
"""
TABLE = RouteTable(parse_network(CONFIG, Path("qmgr.toml")))


def resolve_inboxes(*arguments):
    return [address.queue for address in TABLE.resolve_destinations(*arguments).destinations]


def test_overlapping_routes_produce_one_copy_per_system():
    assert resolve_inboxes("erp", "price") == ["till1", "till2"]


def test_route_is_directional_and_no_match_is_not_an_error():
    assert resolve_inboxes("till1", "price") == []


def test_source_receives_own_message_only_through_explicit_route():
    assert resolve_inboxes("till1", "chat") == ["till2"]
    assert resolve_inboxes("erp", "chat") == ["erp"]


def test_recipients_filter_destinations_and_never_add_any():
    assert resolve_inboxes("erp", "price", ("till1",)) == ["till1"]
    assert resolve_inboxes("erp", "price", ("north",)) == ["till2"]
    assert resolve_inboxes("erp", "price", ("kiosk", "stall")) == []


def test_classes_and_group_members_are_scoped_by_company():
    assert resolve_inboxes("books", "price") == resolve_inboxes("books", "acme/price") == ["stall"]
    assert [TABLE.resolve_destinations(source, "price").priority for source in ("erp", "books")] == [7, 1]


@pytest.mark.parametrize(
    ("arguments", "error_type", "expected_text"),
    [
        (("epr", "price"), UnknownSystem, "Did you mean erp"),
        (("tills", "price"), UnknownSystem, "no system tills"),
        (("erp", "prise"), UnknownClass, "Did you mean price"),
        (("erp", "acme/price"), UnknownClass, "no class acme/price"),
        (("books", "chat"), UnknownClass, "in the company acme"),
        (("erp", "price", ("nort",)), UnknownSystem, "Did you mean north"),
    ],
)
def test_unknown_name_raises_error(arguments, error_type, expected_text):
    with pytest.raises(error_type, match=expected_text):
        TABLE.resolve_destinations(*arguments)


def test_rows_count_source_and_destination_systems():
    rows = [(row.message_class, row.sources, row.destinations) for row in TABLE.list_rows()]
    assert rows == [("price", 1, 2), ("price", 1, 1), ("chat", 2, 2), ("chat", 1, 1), ("acme/price", 1, 1)]
