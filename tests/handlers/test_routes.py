"""Publishes follow the routes across running nodes, and each system has an id map."""

import pytest

import qmgr
from qmgr.config import edit
from tests.handlers.bus import get_copies, list_queue_messages, wait_for_copy


def test_unknown_class_is_rejected_and_nothing_is_stored(nodes):
    hq, _, _ = nodes
    with pytest.raises(qmgr.UnknownClass, match="price"):
        hq.client.publish("prise", b"", source="erp", dedupe_key="unknown")
    with pytest.raises(qmgr.NotFound):
        hq.client.trace("unknown")


def test_route_is_unidirectional_and_unrouted_message_has_no_copies(nodes):
    hq, _, _ = nodes
    sent_id = hq.client.publish("order", b"", source="erp")
    (trace,) = hq.client.trace(sent_id)
    assert (trace.id, trace.message_class, trace.source, trace.copies) == (sent_id, "order", "erp", [])


def test_each_destination_gets_one_unmodified_copy_with_same_id(nodes):
    hq, shop, shop2 = nodes
    body = bytes(range(256))
    sent_id, last_id = [hq.client.publish("price", data, source="erp") for data in (body, b"")]
    assert sorted(copy.destination for copy in hq.client.trace(sent_id)[0].copies) == ["till1", "till2", "till3"]
    for node, inbox in [(shop, "till1"), (shop2, "till2")]:
        first_message, second_message = node.consume_messages(inbox, 2)
        assert (
            first_message.id,
            first_message.body,
            first_message.message_class,
            first_message.source,
            second_message.id,
        ) == (
            sent_id,
            body,
            "price",
            "erp",
            last_id,
        )


def test_recipient_restricts_routes_and_never_adds_one(nodes):
    hq, _, _ = nodes
    assert list(get_copies(hq, hq.client.publish("price", b"", source="erp", recipient="till2"))) == ["till2"]
    assert get_copies(hq, hq.client.publish("price", b"", source="erp", recipient="crm")) == {}


def test_messages_do_not_cross_companies(nodes):
    hq, shop, _ = nodes
    sent_id = shop.client.publish("order", b"", source="acme_till")
    assert list(get_copies(shop, sent_id)) == ["acme_erp"]
    assert hq.consume_messages("acme_erp", 1)[0].id == sent_id
    assert get_copies(shop, shop.client.publish("order", b"", source="acme_till", recipient="erp")) == {}
    for source, message_class in [("acme_till", "note"), ("till1", "acme/order")]:
        with pytest.raises(qmgr.UnknownClass):
            shop.client.publish(message_class, b"", source=source)


def test_system_publishes_only_on_its_own_node(nodes):
    hq, _, _ = nodes
    with pytest.raises(qmgr.UnknownSystem, match="is on SHOP1"):
        hq.client.publish("order", b"", source="till1")


def test_route_applies_only_to_later_messages(nodes):
    hq, shop, _ = nodes
    route = hq.network.path, "stock", "till1", "crm"
    id_before = shop.client.publish("stock", b"", source="till1")
    edit.add_route(*route)
    shop.reload()
    id_during = shop.client.publish("stock", b"", source="till1")
    edit.remove_route(*route)
    shop.reload()
    id_after = shop.client.publish("stock", b"", source="till1")
    assert hq.consume_messages("crm", 1)[0].id == id_during
    assert get_copies(shop, id_before) == get_copies(shop, id_after) == {}


def test_new_route_starts_required_channel(nodes):
    hq, shop, _ = nodes
    route = hq.network.path, "stock", "till1", "till3"
    assert shop.get_channel("SHOP1.TO.SHOP3").state == "inactive"
    edit.add_route(*route)
    shop.reload()
    shop.wait_for_state("SHOP1.TO.SHOP3", "retrying")
    edit.remove_route(*route)
    shop.reload()


def test_higher_priority_class_is_delivered_first(nodes):
    hq, shop, _ = nodes
    note_ids = shop.client.publish_many("note", [b""] * 3, source="till1", recipient="erp")
    hq.wait_for_depth("erp", 3)
    order_id = shop.client.publish("order", b"", source="till1")
    hq.wait_for_depth("erp", 4)
    assert [message.id for message in list_queue_messages(hq, "erp")] == [order_id, *note_ids]
    assert [message.id for message in hq.consume_messages("erp", 4)] == [order_id, *note_ids]


def test_full_or_inhibited_inbox_delays_only_its_copy(nodes):
    hq, _, _ = nodes
    sent_ids = hq.client.publish_many("note", [b""] * 5, source="crm")
    sent_ids.append(hq.client.publish("note", b"", source="crm"))
    assert [message.id for message in hq.consume_messages("erp", 6)] == sent_ids
    copies_by_destination = get_copies(hq, sent_ids[-1])
    assert "is full" in copies_by_destination["small"].reason
    assert "put-inhibited" in copies_by_destination["closed"].reason
    assert hq.client.get("closed") == []

    first_messages = hq.client.get("small", 10)
    assert [message.id for message in first_messages] == sent_ids[:2]
    hq.client.ack(first_messages)
    assert [message.id for message in hq.consume_messages("small", 4)] == sent_ids[2:]

    config_text = hq.network.text
    hq.network.write(config_text.replace("put = false", "put = true"))
    hq.reload()
    assert [message.id for message in hq.consume_messages("closed", 6)] == sent_ids
    hq.network.write(config_text)
    hq.reload()


def test_full_remote_inbox_blocks_copy_at_origin(nodes):
    hq, _, shop2 = nodes
    sent_ids = shop2.client.publish_many("note", [b""] * 3, source="till2")
    assert [message.id for message in hq.consume_messages("erp", 3)] == sent_ids
    blocked_reason = "held on SHOP2.TO.HQ: queue small@HQ is full (max_depth is 2)"
    wait_for_copy(shop2, sent_ids[2], "small", status="awaiting_send", reason=blocked_reason)
    assert [message.id for message in hq.consume_messages("small", 3)] == sent_ids


def test_id_map_is_scoped_by_system_and_kind_and_survives_crash(nodes):
    hq, _, _ = nodes
    hq.client.map_id("erp", "product", "Хлеб", "17")
    hq.client.map_id("erp", "product", "deleted", "18")
    hq.client.map_id("erp", "product", "deleted", None)
    hq.kill()
    hq.start()
    lookups = [
        ("erp", "product", "Хлеб"),
        ("erp", "product", "deleted"),
        ("erp", "shop", "Хлеб"),
        ("crm", "product", "Хлеб"),
    ]
    assert [hq.client.local_id(*lookup) for lookup in lookups] == ["17", None, None, None]
    with pytest.raises(qmgr.TooLarge):
        hq.client.map_id("erp", "product", "я" * 300, "1")
