"""One run: the databases, nodes and applications, the kills, and the final check."""

import os
import random
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

import sqlalchemy as sa

from qmgr import config
from qmgr.api.bridges import ListBridges
from qmgr.api.operating import ListQueues
from tests.harness import Network, wait_until
from tests.harness.databases import create_server
from tests.harness.files import FAST_RETRIES
from tests.soak import kills
from tests.soak.sql.application import APPLICATION_DDL, ROLLED_BACK_BODY, format_body

STREAMS_PER_SHOP = 2
NETWORK = f"""insecure = true
{FAST_RETRIES}
[nodes.HQ]
address = "<HQ>"
[systems.erp]
node = "HQ"
[classes.order]
[[routes]]
class = "order"
source = "tills"
destination = "erp"
[sql.sources.orders]
system = "tills"
url = {{ env = "DATABASE" }}
[sql.destinations.import]
system = "erp"
url = {{ env = "DATABASE" }}
"""
SHOP = '[nodes.SHOP{0}]\n[systems.till{0}]\nnode = "SHOP{0}"\ngroups = ["tills"]\n'


class Application:
    """A process of `tests.soak.sql.application`."""

    def __init__(self, url, *arguments):
        self._command = [sys.executable, "-m", "tests.soak.sql.application", *map(str, arguments)]
        self._environment = os.environ | {"DATABASE": url}
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._command, cwd=Path(__file__).parents[3], env=self._environment)

    def close(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        if self.process.poll() is not None:
            return False
        self.close()
        self.start()
        return True


class SqlSoak:
    """`options` has `database`, `rows`, `shops`, `seconds`, `interval`, `time_limit` and `seed`."""

    def __init__(self, directory, options):
        self._options = options
        self._rng = random.Random(options.seed)
        self._network = Network(directory, NETWORK + "".join(SHOP.format(n) for n in range(1, options.shops + 1)))
        self._databases, self._applications, self._row_counts = {}, [], {}

    def run(self):
        """Return the number of kills of each kind. Raises `AssertionError` if a row is lost, doubled or reordered."""
        with ExitStack() as stack:
            self._server = stack.enter_context(closing(create_server(self._options.database))).start()
            stack.enter_context(closing(self._network))
            self._start_nodes()
            deadline = time.monotonic() + self._options.time_limit
            self._start_applications(stack)
            kill_counts = kills.kill_at_random(
                self._build_actions(),
                lambda: self._is_written() or time.monotonic() > deadline,
                self._rng,
                self._options.interval,
            )
            wait_until(self._is_drained, self._describe_state, timeout=max(deadline - time.monotonic(), 0))
            self._check_rows()
        return kill_counts

    def _start_nodes(self):
        network_config = config.load_network(self._network.path)
        source, destination = network_config.bridges
        for name in network_config.nodes:
            database = self._databases[name] = self._server.create_database()
            database.create_tables(destination if name == "HQ" else source)
            database.execute(*APPLICATION_DDL)
            node = self._network[name]
            node.launch = partial(node.launch, env=os.environ | {"DATABASE": database.url})
        self._nodes = self._network.start(*network_config.nodes)

    def _start_applications(self, stack):
        options, end_time = self._options, time.time() + self._options.seconds
        streams = [(node.name, f"{node.name}-{n}") for node in self._nodes[1:] for n in range(STREAMS_PER_SHOP)]
        self._applications.append(stack.enter_context(closing(Application(self._databases["HQ"].url, "read"))))
        for index, (shop, stream) in enumerate(streams):
            row_count = self._row_counts[stream] = len(range(index, options.rows, len(streams)))
            self._databases[shop].execute(f"INSERT INTO streams VALUES ('{stream}', 0)")
            application = Application(self._databases[shop].url, "write", stream, row_count, end_time)
            self._applications.append(stack.enter_context(closing(application)))

    def _build_actions(self):
        choose = self._rng.choice
        actions = {
            "applications": lambda: choose(self._applications).restart(),
            "nodes": lambda: kills.restart_node(self._choose_node(), with_bridges=choose([False, True])),
            "bridges": lambda: kills.kill_bridge_processes(self._choose_node()),
        }
        if self._options.database != "sqlite":
            actions["database servers"] = lambda: self._server.stop() or self._server.start()
        return actions

    def _choose_node(self):
        """Return the head office as often as a shop."""
        return self._rng.choice([self._nodes[0], self._rng.choice(self._nodes[1:])])

    def _is_written(self):
        statuses = [application.process.poll() for application in self._applications]
        assert not any(statuses), f"An application has failed: the exit statuses are {statuses}"
        return None not in statuses[1:]

    def _is_drained(self):
        """Check the stages in the order of the rows' path, so that no row can pass unseen."""
        with suppress(sa.exc.OperationalError):
            return (
                self._is_written()
                and not any(self._count_rows(node.name, "qmgr_outbox") for node in self._nodes[1:])
                and not any(queue.depth for node in self._nodes[::-1] for queue in node.client.call(ListQueues()))
                and not self._count_rows("HQ", "qmgr_inbox")
            )

    def _count_rows(self, node_name, table):
        return self._databases[node_name].execute(f"SELECT count(*) FROM {table}")[0][0]

    def _describe_state(self):
        states = [(node.client.call(ListBridges()), node.get_status().problems) for node in self._nodes]
        return f"the rows to arrive: {states}"

    def _check_rows(self):
        bodies_by_stream = defaultdict(list)
        for stream, body in self._databases["HQ"].execute("SELECT stream, body FROM received ORDER BY inbox_id"):
            assert body != ROLLED_BACK_BODY.decode(), f"A row of {stream} arrived although it was rolled back"
            bodies_by_stream[stream].append(body)
        for stream, row_count in self._row_counts.items():
            bodies = bodies_by_stream.pop(stream, [])
            assert bodies == [format_body(stream, index) for index in range(row_count)], (
                f"{stream} committed {row_count:,} rows, but {len(bodies):,} arrived, {len(set(bodies)):,} distinct, "
                "or in another order"
            )
        assert not bodies_by_stream, f"Rows of unknown streams arrived: {list(bodies_by_stream)}"
        for node in self._nodes:
            assert "Traceback" not in node.log_path.read_text(), f"{node.log_path} has a traceback"
