"""JMS subscriptions, and bindings to message classes."""

import pytest

from qmgr.api.objects import DeleteQueue, FindSubscription, Subscribe
from qmgr.broker.objects import class_subscriptions
from qmgr.errors import BadRequest, Forbidden, NotFound, ResourceLocked


def subscribe_to(client, topic, name="", **settings):
    return client.call(Subscribe(topic, name, **settings)).name


def publish_to_topic(node, client, topic, body, **options):
    return client.publish_to(*node.broker.objects.router.resolve_topic(topic, client.session), body, **options)


def publish_sales(node, *bodies, **options):
    return node.operator.publish_many("sale", bodies, source="till", **options)


def test_each_subscription_gets_the_messages_that_its_selector_matches(node, client):
    assert publish_to_topic(node, client, "news", b"early") is None
    all_queue, selective_queue = subscribe_to(client, "news"), subscribe_to(client, "news", selector="shop = 7")
    publish_to_topic(node, client, "news", b"7", headers={"shop": 7})
    publish_to_topic(node, client, "news", b"8", headers={"shop": 8})
    assert (client.drain_bodies(all_queue), client.drain_bodies(selective_queue)) == ([b"7", b"8"], [b"7"])
    client.disconnect()
    assert (node.list_declared_names(), node.list_objects().bindings) == ([], [])


def test_no_local_omits_the_subscribers_own_messages(node, client):
    queue = subscribe_to(client, "news", client_id="me", no_local=True)
    publish_to_topic(node, client, "news", b"own", client_id="me")
    publish_to_topic(node, client, "news", b"other", client_id="you")
    assert client.drain_bodies(queue) == [b"other"]


def test_topic_may_name_a_declared_exchange(node, client):
    client.declare_exchange("events", "topic")
    queue = subscribe_to(client, "events")
    client.publish_to("events", "any.key", b"1")
    publish_to_topic(node, client, "events", b"2")
    assert client.drain_bodies(queue) == [b"1", b"2"]


def test_durable_subscription_collects_through_a_restart_until_it_is_deleted(node, client):
    settings = {"client_id": "me", "durable": True, "selector": "shop = 7"}
    queue = subscribe_to(client, "news", "s", **settings)
    client.add_consumer(queue).remove()
    node.restart()
    for shop in 7, 8:
        publish_to_topic(node, client, "news", b"%d" % shop, headers={"shop": shop})
    assert subscribe_to(client, "news", "s", **settings) == queue
    assert client.drain_bodies(queue) == [b"7"]
    subscription = client.call(FindSubscription("s", "me"))
    assert (subscription.queue, subscription.topic, subscription.selector) == (queue, "news", "shop = 7")
    client.call(DeleteQueue(queue))
    with pytest.raises(NotFound):
        client.call(FindSubscription("s", "me"))


def test_subscription_with_other_settings_replaces_an_inactive_one(node, client):
    queue = subscribe_to(client, "old", "s", durable=True)
    publish_to_topic(node, client, "old", b"old")
    with pytest.raises(BadRequest, match="Invalid selector"):
        subscribe_to(client, "old", "s", durable=True, selector="shop =")
    consumer = client.add_consumer(queue)
    with pytest.raises(ResourceLocked):
        subscribe_to(client, "new", "s", durable=True)
    consumer.remove()
    assert client.count_ready(queue) == 1
    assert subscribe_to(client, "new", "s", durable=True) == queue
    assert publish_to_topic(node, client, "old", b"old") is None
    publish_to_topic(node, client, "new", b"new")
    assert client.drain_bodies(queue) == [b"new"]


def test_only_a_shared_subscription_takes_a_second_consumer(node, client):
    unshared_queue = subscribe_to(client, "news", "unshared", durable=True)
    client.add_consumer(unshared_queue)
    with pytest.raises(ResourceLocked):
        client.add_consumer(unshared_queue)
    with pytest.raises(ResourceLocked):
        subscribe_to(client, "news", "unshared", durable=True)
    consumers = [
        member.add_consumer(subscribe_to(member, "news", "shared", shared=True)) for member in (client, node.connect())
    ]
    assert consumers[0].queue == consumers[1].queue
    for consumer in consumers:
        consumer.remove()
    subscribe_to(client, "news", "never attached", shared=True)
    node.run_until_idle(61)
    assert node.list_declared_names() == [unshared_queue]


def test_subscriptions_of_two_systems_are_separate(node, client):
    other_client = node.connect("crm", "crm")
    queue = subscribe_to(client, "news", "я" * 127, client_id="ю" * 127, durable=True)
    assert subscribe_to(other_client, "news", "я" * 127, client_id="ю" * 127, durable=True) != queue
    with pytest.raises(Forbidden):
        other_client.call(DeleteQueue(queue))
    with pytest.raises(Forbidden):
        client.publish_to("", queue, b"bypasses the topic")


def test_subscription_to_a_class_sees_only_what_the_routes_give_its_system(node):
    erp, web = node.connect("erp", "erp", declare=()), node.connect("web", "web", declare=())
    publish_sales(node, b"earlier")
    erp_queue, web_queue = subscribe_to(erp, "sale"), subscribe_to(web, "sale")
    (message_id,) = publish_sales(node, b"sale")
    publish_sales(node, b"for crm", recipient="crm")
    node.operator.publish("note", b"note", source="till")
    assert [(message.id, message.source) for message in erp.drain_messages(erp_queue)] == [(message_id, "till")]
    assert web.drain_bodies(web_queue) == []
    assert erp.drain_bodies("erp") == [b"earlier", b"sale", b"note"]
    node.verify_store()


def test_durable_subscription_to_a_class_takes_its_messages_from_the_inbox(node, client):
    queue = subscribe_to(client, "sale", "large", durable=True, selector="total > 100")
    small_id, large_id = (publish_sales(node, b"%d" % total, headers={"total": total})[0] for total in (5, 500))
    node.restart()
    publish_sales(node, b"600", headers={"total": 600})
    assert (client.drain_bodies(queue), client.drain_bodies("erp")) == ([b"500", b"600"], [b"5"])
    assert node.trace_copies(large_id)["erp"] == ("processed", f"passed to {queue}")
    assert set(node.trace_copies(small_id)) == {"erp", "crm"}
    node.verify_store()


def test_binding_to_a_class_matches_routing_keys_and_headers(node, client):
    conditions = {"every": ("", {}), "by_key": ("shop.*", {}), "by_header": ("#", {"shop": 7})}
    for name, (routing_key, arguments) in conditions.items():
        client.declare_queue(name, durable=True)
        client.bind("sale", name, routing_key, arguments)
    client.bind("sale", "every", "shop.7")
    publish_sales(node, b"key", properties={"routing_key": "shop.7"})
    publish_sales(node, b"header", headers={"shop": 7}, properties={"routing_key": "web"})
    publish_sales(node, b"no key")
    assert {name: client.drain_bodies(name) for name in (*conditions, "erp")} == {
        "every": [b"key", b"header", b"no key"],
        "by_key": [b"key", b"no key"],
        "by_header": [b"header"],
        "erp": [],
    }
    with pytest.raises(BadRequest, match="only a declared queue"):
        node.connect("orders", put=("ORDERS@HQ",)).bind("sale", "ORDERS")


def test_class_binding_of_a_revoked_token_leaves_messages_in_the_inbox_until_it_is_renewed(node, client, monkeypatch):
    monkeypatch.setattr(class_subscriptions, "_STEP_BUDGET", 1)
    queue = subscribe_to(client, "sale", "s", durable=True)
    node.revoke_token("app")
    for body in b"1", b"2", b"3":
        publish_sales(node, body)
    assert (node.get_queue_info("erp").depth, node.get_queue_info(queue).depth) == (3, 0)
    successor = node.connect("successor")
    subscribe_to(successor, "sale", "s", durable=True)
    assert (successor.drain_bodies("erp"), successor.drain_bodies(queue)) == ([], [b"1", b"2", b"3"])


def test_scheduled_message_reaches_a_subscription_when_it_is_due(node, client):
    queue = subscribe_to(client, "sale", "s", durable=True)
    publish_sales(node, b"later", delay=60)
    assert client.drain_bodies(queue) == []
    node.run_until_idle(61)
    assert client.drain_bodies(queue) == [b"later"]
    node.verify_store()


def test_full_subscription_queue_keeps_the_excess_of_a_class(node, client):
    client.declare_queue("q", {"x-max-length": 1, "x-overflow": "reject-publish"}, durable=True)
    client.bind("sale", "q")
    publish_sales(node, b"1", b"2", b"3")
    assert client.count_ready("q") == 1
    assert client.drain_bodies("q") == [b"1", b"2", b"3"]
