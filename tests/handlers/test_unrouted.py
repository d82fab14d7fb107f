"""A publish that no route matches is accepted, and reported in `status` and the log."""

from contextlib import closing

import pytest

from qmgr import config
from qmgr.api.operating import GetStatus
from qmgr.broker.log import BURST_SIZE
from qmgr.broker.unrouted_publishes import MAX_ENTRIES, REPORT_SECONDS
from tests.harness.in_process import InProcessNode

CONFIG = """insecure = true
[nodes.HQ]
[systems]
erp = { node = "HQ", groups = ["office", "nobody"] }
crm = { node = "HQ", groups = ["office"] }
till = { node = "HQ" }
[classes]
price = {}
""" + "".join(f"class{index} = {{}}\n" for index in range(MAX_ENTRIES + 1))


@pytest.fixture
def node(tmp_path):
    with closing(InProcessNode(tmp_path, CONFIG)) as in_process_node:
        yield in_process_node


def configure_route(node, source, destination):
    route = f'[[routes]]\nclass = "price"\nsource = "{source}"\ndestination = "{destination}"\n'
    node.broker.apply_config(config.parse_network(CONFIG + route, node.network.path))


def list_problems(node):
    return [problem.text for problem in node.create_client().call(GetStatus()).problems if problem.subject == "routes"]


def list_events(caplog):
    return [record.fields for record in caplog.records if record.getMessage() == "publish unrouted"]


def test_problem_has_class_source_count_and_age_and_log_is_rate_limited(node, caplog):
    for _ in range(20):
        assert node.create_client().publish("price", b"", source="erp")
    node.run_until_idle(120)
    assert list_problems(node) == [
        "No route matches class price from erp, so nobody received 20 messages, the last published 2m ago. "
        "Publish again after: qmgr route add price erp DESTINATION"
    ]
    assert [(event["class"], event["source"]) for event in list_events(caplog)] == [("price", "erp")] * BURST_SIZE


def test_problem_ends_only_for_sources_that_a_new_route_covers(node):
    for source in ("erp", "till"):
        node.create_client().publish("price", b"", source=source)
    configure_route(node, "office", "till")
    (text,) = list_problems(node)
    assert "price from till" in text


def test_problem_ends_a_day_after_last_publish_and_count_restarts(node):
    for _ in range(2):
        node.create_client().publish("price", b"", source="erp")
        node.run_until_idle(REPORT_SECONDS - 1)
    assert "2 messages" in list_problems(node)[0]
    node.run_until_idle(1)
    assert list_problems(node) == []
    node.create_client().publish("price", b"", source="erp")
    assert "1 message," in list_problems(node)[0]


@pytest.mark.parametrize(("destination", "recipient"), [("crm", "till"), ("nobody", None)])
def test_route_that_selects_no_system_is_logged_and_is_no_problem(node, caplog, destination, recipient):
    configure_route(node, "erp", destination)
    node.create_client().publish("price", b"", source="erp", recipient=recipient)
    assert list_problems(node) == []
    assert len(list_events(caplog)) == node.broker.queues.counters.unrouted == 1


def test_least_recent_class_is_evicted_beyond_limit(node):
    for index in range(MAX_ENTRIES + 1):
        node.create_client().publish(f"class{index}", b"", source="erp")
    problems = list_problems(node)
    assert len(problems) == MAX_ENTRIES
    assert f"class{MAX_ENTRIES} " in problems[0] and "class1 " in problems[-1]
