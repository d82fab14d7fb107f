"""A node with routes for the scripted handlers, and worker processes that run them."""

import json
import signal
import subprocess
from pathlib import Path

import pytest

from tests.handlers.bus import purge_queues
from tests.harness import wait_until
from tests.harness.nodes import QMGR

HANDLERS_PATH = Path(__file__).with_name("scripted.py")
CONFIG = """insecure = true
routes = [
    { class = "job", source = "till", destination = "erp" },
    { class = "urgent", source = "till", destination = "erp" },
    { class = "off", source = "till", destination = "erp" },
    { class = "other", source = "till", destination = "erp" },
    { class = "answer", source = "erp", destination = "till" },
]
classes = { job = {}, urgent = { priority = 9 }, off = {}, other = {}, answer = {} }
systems = { erp = { node = "HQ" }, till = { node = "HQ" } }
[nodes.HQ.queues.erp]
max_attempts = 2
[nodes.SHOP1]
address = "<SHOP1>"
"""


class WorkerPool:
    """Runs `qmgr work` with the handlers of scripted.py, in `directory`."""

    def __init__(self, node, directory):
        self.node = node
        self.directory = directory
        self.processes = []
        for name in ("events", "log"):
            (directory / name).touch()

    def start_worker(self, *options, app="app"):
        command = [*QMGR, "-c", self.node.network.path, "work", f"{HANDLERS_PATH}:{app}", *map(str, options)]
        with (self.directory / "log").open("ab") as log:
            self.processes.append(subprocess.Popen(command, cwd=self.directory, stdin=subprocess.DEVNULL, stderr=log))
        return self.processes[-1]

    def stop_worker(self, process):
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 0, self.read_log()

    def publish_jobs(self, *bodies, message_class="job", **options):
        return self.node.client.publish_many(
            message_class, [body.encode() for body in bodies], source="till", **options
        )

    def create_flag(self, name):
        """Create the file that handlers of a "wait NAME" message wait for."""
        (self.directory / name).touch()

    def read_events(self, event=None):
        return [line for line in self._read_json_lines("events") if event in (None, line["event"])]

    def get_event_ids(self, event):
        return [line["id"] for line in self.read_events(event)]

    def wait_for_event(self, event, *message_ids):
        """Wait until a handler has recorded `event` for each of the message ids."""
        wait_until(
            lambda: set(message_ids) <= set(self.get_event_ids(event)),
            lambda: f"{event}: {self.read_events()[-5:]} {self.read_log()}",
        )

    def read_log(self, event=None):
        return [line for line in self._read_json_lines("log") if event in (None, line["event"])]

    def _read_json_lines(self, name):
        return [json.loads(line) for line in (self.directory / name).read_text().split("\n")[:-1]]


@pytest.fixture(scope="module")
def hq(module_network):
    return module_network(CONFIG).start("HQ")[0]


@pytest.fixture
def workers(hq, tmp_path):
    pool = WorkerPool(hq, tmp_path)
    yield pool
    for process in pool.processes:
        process.kill()
        process.wait()
    if hq.process.poll() is not None:
        hq.start()
    wait_until(lambda: purge_queues(hq) or not hq.get_status().depth)
