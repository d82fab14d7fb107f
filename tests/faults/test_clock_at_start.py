"""A daemon starts with a wrong wall clock, or is suspended. The clocks are patched in that process only."""

import json
import os
import time

import pytest

from qmgr.platform import system_clock
from tests.harness import wait_until
from tests.harness.files import TWO_NODES

YEAR = 365 * 86400

# Python imports `sitecustomize` at startup. The JSON file at $CLOCK_STATE holds the simulated kernel clock state.
SITECUSTOMIZE = """
import json, os, pathlib, time
from qmgr.platform import system_clock

def read_state(name):
    return json.loads(pathlib.Path(os.environ["CLOCK_STATE"]).read_text())[name]

def clock_gettime(clock, real=time.clock_gettime):
    name = {time.CLOCK_REALTIME: "skew", time.CLOCK_BOOTTIME: "suspended"}.get(clock)
    return real(clock) + (read_state(name) if name else 0)

time.clock_gettime = clock_gettime
time.time = lambda: clock_gettime(time.CLOCK_REALTIME)
system_clock.read_boot_id = lambda real=system_clock.read_boot_id: real() ^ read_state("boot")
system_clock._read_max_error = lambda: 1 if read_state("synchronized") else None
"""


def set_clock_state(node, *, skew=0, suspended=0, boot=0, synchronized=False):
    path = node.network.directory / "next.json"
    path.write_text(json.dumps({"skew": skew, "suspended": suspended, "boot": boot, "synchronized": synchronized}))
    return path.rename(node.network.directory / f"{node.name}.json")


def start_node(node, **state):
    directory = node.network.directory
    (directory / "sitecustomize.py").write_text(SITECUSTOMIZE)
    state_path = set_clock_state(node, **state)
    return node.start(env=os.environ | {"PYTHONPATH": str(directory), "CLOCK_STATE": str(state_path)})


def get_clock_problems(node):
    return [problem.text for problem in node.get_status().problems if problem.subject == "clock"]


@pytest.mark.slow
@pytest.mark.parametrize("confirmed_by", ["kernel", "peer HQ"])
def test_boots_with_wrong_clock_expire_no_message(network, confirmed_by):
    nodes = network(TWO_NODES)
    shop = start_node(nodes["SHOP1"], synchronized=True)
    for queue in ("PRICES", "ORDERS@HQ"):
        shop.client.put_many(queue, [b"body"] * 100, expiry=30 * 86400)
    for boot, skew in enumerate([-20 * YEAR, 0, YEAR], start=1):
        shop.stop()
        start_node(shop, skew=skew, boot=boot)
        assert shop.client.get("PRICES", wait=0) == []
        assert "(200) are withheld" in get_clock_problems(shop)[0]
    if confirmed_by == "kernel":
        set_clock_state(shop, boot=3, synchronized=True)
    hq = start_node(nodes["HQ"], synchronized=confirmed_by != "kernel")
    assert (len(shop.consume_messages("PRICES", 100)), len(hq.consume_messages("ORDERS", 100))) == (100, 100)
    assert get_clock_problems(shop) == []
    assert f'"source": "{confirmed_by}"' in shop.log_path.read_text().rpartition("clock confirmed")[2]


@pytest.mark.slow
def test_expiry_during_suspend_is_applied_and_logged(network):
    shop = start_node(network(TWO_NODES)["SHOP1"])
    shop.client.put("PRICES", b"expired", expiry=15)
    shop.client.put("PRICES", b"unexpired", expiry=60)
    set_clock_state(shop, suspended=20, skew=20)
    assert [message.body for message in shop.consume_messages("PRICES", 1)] == [b"unexpired"]
    wait_until(lambda: '"destination": "PRICES@SHOP1"' in shop.log_path.read_text())


def test_kernel_reports_stable_boot_id_and_consistent_clocks():
    assert system_clock.read_boot_id() == system_clock.read_boot_id() != 0
    suspended_seconds = system_clock.read_suspended_seconds()
    assert suspended_seconds + time.monotonic() == pytest.approx(time.clock_gettime(time.CLOCK_BOOTTIME), abs=1)
    now = system_clock.read_synchronized_time()
    assert now is None or now.earliest - 1000 <= time.time() * 1000 <= now.latest + 1000
