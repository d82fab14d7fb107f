"""Exchanges, bindings, and the routing of publishes."""

import re
from itertools import product

import pytest

from qmgr.api.messaging import Target
from qmgr.api.objects import DeleteExchange, DeleteQueue, Unbind
from qmgr.broker.objects.routing import NEEDS_MESSAGE
from qmgr.broker.objects.topic_trie import TopicTrie
from qmgr.client.prepared import prepare_messages
from qmgr.errors import BadRequest, Forbidden, NotFound, PreconditionFailed, QueueFull


def declare_bound_queues(client, exchange, routing_keys):
    for name, routing_key in routing_keys.items():
        client.declare_queue(name)
        client.bind(exchange, name, routing_key)


def list_bindings(node):
    return [(binding.source, binding.destination) for binding in node.list_objects().bindings]


def list_declared_exchanges(node):
    return [exchange.name for exchange in node.list_objects().exchanges if exchange.token]


def test_topic_trie_agrees_with_regular_expressions():
    def list_word_sequences(words):
        return [".".join(sequence) for length in range(5) for sequence in product(words, repeat=length)]

    fragments = {"*": r"\.[^.]*", "#": r"(\.[^.]*)*", "a": r"\.a"}
    patterns, trie = list_word_sequences(fragments), TopicTrie()
    expressions = {
        pattern: re.compile("".join(fragments[word] for word in pattern.split(".") if word)) for pattern in patterns
    }
    for pattern in patterns:
        trie.add_value(pattern, pattern)
    for pattern in patterns[::2]:
        trie.remove_value(pattern, pattern)
    for key in [*list_word_sequences(["a", "b"]), "a.", ".", "*", "#.a"]:
        expected_patterns = [pattern for pattern in patterns[1::2] if expressions[pattern].fullmatch(key and f".{key}")]
        assert sorted(trie.find_values(key)) == sorted(expected_patterns), key


def test_topic_pattern_with_many_wildcards_does_not_backtrack():
    trie = TopicTrie()
    trie.add_value("#.a." * 60 + "b", "value")
    assert trie.find_values("a." * 120 + "c") == []
    assert trie.find_values("a." * 120 + "b") == ["value"]


@pytest.mark.parametrize(
    ("exchange", "expected_queues"),
    [("amq.direct", ["exact"]), ("amq.topic", ["exact", "wildcard"]), ("amq.fanout", ["exact", "wildcard", "other"])],
)
def test_exchange_type_selects_the_queues(node, client, exchange, expected_queues):
    declare_bound_queues(client, exchange, {"exact": "a.b", "wildcard": "a.*", "other": "c"})
    (message_id,) = client.publish_to(exchange, "a.b", b"x")
    assert set(node.trace_copies(message_id)) == {f"{name}@HQ" for name in expected_queues}
    assert all(client.drain_bodies(name) == [b"x"] for name in expected_queues)


def test_headers_exchange_matches_all_or_any(node, client):
    conditions = {
        "all": {"kind": b"sale", "shop": 1, "x-ignored": 1},
        "any": {"x-match": "any", "kind": "sale", "shop": 1},
        "present": {"shop": None},
        "with-x": {"x-match": "all-with-x", "x-tenant": "a"},
    }
    for name, arguments in conditions.items():
        client.declare_queue(name)
        client.bind("amq.headers", name, "ignored", arguments)
    assert node.broker.objects.router.route_message(client.session, "amq.headers", "") is NEEDS_MESSAGE
    for body, headers in [
        (b"both", {"kind": "sale", "shop": 1}),
        (b"kind", {"kind": "sale"}),
        (b"boolean", {"shop": True}),
        (b"tenant", {"x-tenant": "a"}),
    ]:
        client.publish_to("amq.headers", "", body, headers=headers)
    assert {name: client.drain_bodies(name) for name in conditions} == {
        "all": [b"both"],
        "any": [b"both", b"kind"],
        "present": [b"both", b"boolean"],
        "with-x": [b"tenant"],
    }
    with pytest.raises(BadRequest, match="x-match"):
        client.bind("amq.headers", "all", arguments={"x-match": "most"})


def test_routes_follow_each_change_and_unroutable_messages_are_counted(node, client):
    with pytest.raises(NotFound):
        client.publish_to("e", "key", b"x")
    client.declare_exchange("e")
    assert client.publish_to("e", "key", b"before") is None
    declare_bound_queues(client, "e", {"q": "key"})
    client.publish_to("e", "key", b"bound")
    client.call(Unbind("e", "q", "key"))
    client.call(Unbind("e", "q", "key"))
    assert client.publish_to("e", "key", b"after") is None
    assert client.drain_bodies("q") == [b"bound"]
    (info,) = [exchange for exchange in node.list_objects().exchanges if exchange.name == "e"]
    assert (info.published_count, info.unroutable_count) == (3, 2)


def test_exchange_cycle_and_repeated_bindings_give_one_copy(client):
    client.declare_exchange("a", "fanout")
    client.declare_exchange("b", "fanout", internal=True)
    client.bind("a", "b", to_exchange=True)
    client.bind("b", "a", to_exchange=True)
    declare_bound_queues(client, "b", {"q": "", "only_b": ""})
    client.bind("a", "q")
    client.publish_to("a", "", b"x")
    assert (client.drain_bodies("q"), client.drain_bodies("only_b")) == ([b"x"], [b"x"])
    with pytest.raises(Forbidden, match="internal"):
        client.publish_to("b", "", b"x")


def test_alternate_exchange_gets_only_unmatched_messages(client):
    client.declare_exchange("e", arguments={"alternate-exchange": "amq.fanout"})
    declare_bound_queues(client, "e", {"matched": "key"})
    declare_bound_queues(client, "amq.fanout", {"unmatched": ""})
    client.publish_to("e", "key", b"1")
    client.publish_to("e", "other", b"2")
    assert (client.drain_bodies("matched"), client.drain_bodies("unmatched")) == ([b"1"], [b"2"])


def test_exchange_declarations_are_checked(client):
    client.declare_exchange("e", "topic", durable=True)
    client.declare_exchange("e", "topic", durable=True)
    client.declare_exchange("e", passive=True)
    client.declare_exchange("amq.topic", "topic", durable=True)
    with pytest.raises(PreconditionFailed, match="type=topic, and was declared with type=fanout"):
        client.declare_exchange("e", "fanout", durable=True)
    with pytest.raises(NotFound):
        client.declare_exchange("missing", passive=True)
    with pytest.raises(BadRequest, match="x-delayed-type is not supported"):
        client.declare_exchange("f", arguments={"x-delayed-type": "direct"})
    for name in "", "amq.mine":
        with pytest.raises(Forbidden):
            client.declare_exchange(name)
    for name in "", "amq.direct", "sale":
        with pytest.raises(Forbidden):
            client.call(DeleteExchange(name))
    declare_bound_queues(client, "e", {"q": ""})
    with pytest.raises(PreconditionFailed):
        client.call(DeleteExchange("e", if_unused=True))
    with pytest.raises(Forbidden):
        client.bind("", "q")


def test_auto_delete_exchanges_end_with_their_last_binding(node, client):
    for name in "a", "b", "unbound":
        client.declare_exchange(name, durable=True, auto_delete=True)
    client.bind("a", "b", to_exchange=True)
    declare_bound_queues(client, "b", {"q": "1", "r": "2"})
    client.call(DeleteQueue("q"))
    assert list_declared_exchanges(node) == ["a", "b", "unbound"]
    client.call(DeleteQueue("r"))
    node.restart()
    assert (list_declared_exchanges(node), list_bindings(node)) == (["unbound"], [])


def test_binding_survives_a_restart_only_if_both_ends_do(node, client):
    client.declare_exchange("durable", "fanout", durable=True)
    client.declare_exchange("transient", "fanout")
    client.declare_exchange("deleted", "fanout", durable=True)
    client.declare_queue("durable", durable=True)
    client.declare_queue("transient")
    for exchange, queue in product(["durable", "transient", "deleted"], ["durable", "transient"]):
        client.bind(exchange, queue)
    client.bind("durable", "transient", to_exchange=True)
    client.call(DeleteExchange("deleted"))
    node.restart()
    assert (list_declared_exchanges(node), list_bindings(node)) == (["durable"], [("durable", "durable")])
    client.publish_to("durable", "", b"x")
    assert client.drain_bodies("durable") == [b"x"]


def test_binding_to_an_alias_leads_to_another_node(node):
    client = node.connect(put=("PRICES@SHOP",))
    declare_bound_queues(client, "amq.fanout", {"audit": ""})
    client.bind("amq.fanout", "TO_SHOP")
    client.bind("amq.fanout", "PRICES@SHOP")
    (message_id,) = client.publish_to("amq.fanout", "", b"x")
    assert {name: status for name, (status, _) in node.trace_copies(message_id).items()} == {
        "PRICES@SHOP": "awaiting_send",
        "audit@HQ": "new",
    }
    assert node.get_queue_info("SHOP").depth == 1


def test_publish_is_stored_for_all_queues_or_none(client):
    declare_bound_queues(client, "amq.fanout", {"a": ""})
    client.declare_queue("full", {"x-max-length": 0, "x-overflow": "reject-publish"})
    client.bind("amq.fanout", "full")
    with pytest.raises(QueueFull):
        client.publish_to("amq.fanout", "", b"x")
    assert client.drain_bodies("a") == []


def test_dedupe_key_applies_to_a_publish_to_several_queues(client):
    declare_bound_queues(client, "amq.fanout", {"a": "", "b": ""})
    first_ids = client.publish_to("amq.fanout", "", b"x", dedupe_key="k")
    assert client.publish_to("amq.fanout", "", b"x", dedupe_key="k") == first_ids
    assert (client.drain_bodies("a"), client.drain_bodies("b")) == ([b"x"], [b"x"])


def test_queue_that_is_deleted_after_routing_is_skipped(node, client):
    declare_bound_queues(client, "amq.fanout", {"a": "", "b": ""})
    target = node.broker.objects.router.route_message(client.session, "amq.fanout", "")
    client.call(DeleteQueue("a"))
    client.send(prepare_messages(target, [b"x"], {}, 100))
    assert client.drain_bodies("b") == [b"x"]
    client.call(DeleteQueue("b"))
    client.send(prepare_messages(target, [b"x"], {}, 100))
    assert node.get_queue_info("a") is None
    node.verify_store()


def test_extra_routing_keys_add_their_queues(node, client):
    for name in "a", "b":
        client.declare_queue(name)
    target = node.broker.objects.router.route_with_keys(client.session, "", "missing", ["b", "a", "b"], None)
    assert target.queues == ("a", "b")


def test_client_cannot_name_routed_queues_itself(node):
    put = prepare_messages(("ORDERS", None, None, (), None, None), [b"x"], {}, 100)
    put.request.target = Target(queues=("PRIVATE",))
    with pytest.raises(BadRequest, match="only the node can set"):
        node.create_client().send(put)


def test_exchange_named_for_a_class_publishes_as_the_tokens_system(node):
    till = node.connect("till", "till", declare=())
    till.declare_exchange("sale", "topic", durable=True)
    till.publish_to("sale", "any.key", b"x")
    for inbox in "erp", "crm":
        (message,) = node.operator.get(inbox)
        assert (message.message_class, message.source) == ("sale", "till")
    assert till.publish_to("unrouted", "", b"x") is None
    assert any("unrouted" in problem for problem in node.list_problems())
    with pytest.raises(Forbidden, match="requires the token of a system"):
        node.connect("admin", None).publish_to("sale", "", b"x")
