"""A file bridge that a test runs step by step, against a node with no sockets."""

import io
import os
from pathlib import Path

from qmgr.api.operating import ListQueues
from qmgr.bridges.assignment import list_assignments
from qmgr.bridges.context import BridgeContext
from qmgr.bridges.files.destination import Destination
from qmgr.bridges.files.service import FileCommitService
from qmgr.bridges.files.source import Source
from tests.harness.in_process import InProcessNode
from tests.harness.waiting import wait_until

NETWORK = """
insecure = true
[nodes.HQ]
{node}
[systems.till]
node = "HQ"
[systems.erp]
node = "HQ"
[classes.sale]
{route}
[files.destinations.import]
system = "erp"
directory = "in"
[files.sources.sales]
system = "till"
class = "sale"
directory = "out"
{source}
"""
ROUTE = '[[routes]]\nclass = "sale"\nsource = "till"\ndestination = "erp"'


class BridgeNode(InProcessNode):
    """Has the source `sales`, which reads `out`, and the destination `import`, which writes its messages to `in`."""

    def __init__(self, directory, *, node="", source='settle_time = "1ms"', route=ROUTE):
        Path(directory).mkdir(exist_ok=True)
        super().__init__(directory, NETWORK.format(node=node, source=source, route=route))
        self.source_path, self.destination_path = Path(directory) / "out", Path(directory) / "in"
        self.source_path.mkdir(exist_ok=True)
        self.destination_path.mkdir(exist_ok=True)
        self.client = self.create_client()
        self._bridges = []

    def _start(self):
        super()._start()
        self.broker.register_handlers(FileCommitService().get_handlers())

    def create_bridge(self, name, before_request=lambda: None):
        """Return the bridge `name`. It calls `before_request` before and after each request to the node."""
        (assignment,) = (assignment for assignment in list_assignments(self.network, "HQ") if assignment.name == name)
        client = _BridgeClient(self.create_client(), before_request)
        context = BridgeContext(assignment, io.BytesIO())
        context.send_exchange = client.send_request
        self._bridges.append((Source if name == "sales" else Destination)(context, client))
        return self._bridges[-1]

    def close_bridges(self):
        while self._bridges:
            self._bridges.pop().close_directory()

    def restart(self):
        super().restart()
        self.client = self.create_client()

    def take_files(self):
        """Consume the inbox, and return the name and body of each message."""
        files = []
        while messages := self.client.get("erp", 1000):
            files += [(message.headers["filename"], message.body) for message in messages]
            self.client.ack(messages)
        return files

    def put_file(self, name, body):
        return self.client.put("erp", body, headers={"filename": name})

    def get_inbox(self):
        return self.client.call(ListQueues("erp"))[0]


class _BridgeClient:
    def __init__(self, client, before_request):
        self._client = client
        self._before_request = before_request

    def __getattr__(self, name):
        def call(*arguments, **options):
            if name == "settle" and not arguments[0]:
                return None
            self._before_request()
            result = getattr(self._client, name)(*arguments, **options)
            self._before_request()
            return result

        return call


def drop_file(directory, name, body):
    """Write a file as an application should: under a hidden name, and then renamed."""
    (directory / ".new").write_bytes(body)
    os.rename(directory / ".new", directory / os.fsdecode(name))


def read_files(directory):
    """Return the body of each visible file of `directory`, by name."""
    return {path.name: path.read_bytes() for path in directory.iterdir() if not path.name.startswith(".")}


def run_until(bridge, condition):
    """Run steps until `condition(report)` holds, and return that report."""
    reports = []

    def run_step():
        reports.append(bridge.run_step())
        return condition(reports[-1])

    wait_until(run_step, lambda: reports[-1])
    return reports[-1]
