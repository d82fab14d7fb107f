"""Runs the soak of a highly available node: starts its network, injects the faults, and checks the results."""

import statistics
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, closing
from random import Random

from qmgr.api.tokens import CreateToken, Scope
from qmgr.demo.postgres import TemporaryPostgres
from qmgr.ha.service import MAX_LOG_MULTIPLE, MIN_LOG_BYTES
from qmgr.store.files import DATA_FILE
from tests.harness import Network
from tests.harness.ha_faults import FAILOVERS, HA_NETWORK, INSTANCE_NAMES, FailoverCluster, shorten_lease
from tests.harness.nodes import reserve_port
from tests.harness.stores import assert_store_valid
from tests.soak.gauges import MIB
from tests.soak.ha.traffic import TOKEN_NAME, AmqpTraffic, OrderTraffic, PriceTraffic, get_token_path
from tests.soak.run import STALL_TIMEOUT

# History is trimmed during most of the run. It outlasts any failover, since the AMQP publisher relies on dedupe keys.
NETWORK_FILE = (
    HA_NETWORK.replace("[nodes.HQ]", 'compression = "off"\n[nodes.HQ]')
    + f"""
[defaults.node]
history = "{2 * STALL_TIMEOUT}s"
history_bytes = "16MiB"
"""
)
#: Each stream's percentage of the messages. pika needs ten times the CPU time per message.
STREAM_PERCENTAGES = {OrderTraffic: 47, PriceTraffic: 47, AmqpTraffic: 6}
#: Besides one of each in `FAILOVERS`, every round of the schedule has these faults.
FREQUENT_FAILOVERS = (
    FailoverCluster.kill_active,
    FailoverCluster.kill_active_and_delete_disk,
    FailoverCluster.stop_active,
    FailoverCluster.switch_over,
) * 3
#: PostgreSQL is also crashed and restarted once per this many failovers.
FAILOVERS_PER_DATABASE_RESTART = 20
_SIZES_QUERY = """SELECT (SELECT coalesce(sum(length(payload)), 0) FROM qmgr_log),
    (SELECT coalesce(sum(length(content)), 0) FROM qmgr_snapshot_blocks), pg_database_size(current_database())"""


class FailoverSoak:
    def __init__(self, directory, options):
        self._options = options
        self._random = Random(options.seed)
        self._started_at = time.monotonic()
        self._network = Network(directory, shorten_lease(NETWORK_FILE))
        self._shop = self._network["SHOP1"]
        message_counts = [options.messages * percentage // 100 for percentage in STREAM_PERCENTAGES.values()]
        message_counts[0] += options.messages - sum(message_counts)
        #: Each stream, with its number of messages.
        self._streams = {
            stream_class(self._network, message_count, options.size, STALL_TIMEOUT, options.seed): message_count
            for stream_class, message_count in zip(STREAM_PERCENTAGES, message_counts, strict=True)
        }
        self._max_store_bytes = 0
        #: For each fault, the seconds from its injection until its messages had arrived and the standby was ready.
        self.recovery_times = defaultdict(list)
        self.counts = Counter()

    def run(self):
        """Run the soak. Raises `AssertionError` if a guarantee is violated."""
        network = self._network
        network.issue_certificates()
        with ExitStack() as exit_stack:
            exit_stack.callback(network.close)
            # The clients are forked before this process has threads.
            for stream in self._streams:
                exit_stack.enter_context(stream)
            self._postgres = exit_stack.enter_context(TemporaryPostgres(reserve_port()))
            self._cluster = exit_stack.enter_context(closing(FailoverCluster(network, [self._postgres])))
            self._shop.launch()
            active, _ = self._cluster.start(*INSTANCE_NAMES)
            token = active.client.call(CreateToken(TOKEN_NAME, Scope.OPERATE)).token
            get_token_path(network).write_text(token)
            print(f"{'seconds':>8}{'messages':>12}{'failovers':>11}{'log':>9}{'snapshots':>11}{'database':>10}  (MiB)")
            faults = self._build_schedule()
            for number, fault in enumerate(faults, 1):
                active = self._run_round(fault, active, number / (len(faults) + 1))
                self._check_database_size(is_printed=number % max(len(faults) // 20, 1) == 0)
            self._set_produce_limits(1)
            self._wait_for_streams()
            for stream in self._streams:
                stream.assert_ids_match()
            self._assert_clean_final_state()

    def format_recovery_times(self):
        lines = [f"{'fault':<30}{'count':>6}{'median':>8}{'maximum':>9}  (seconds until fully recovered)"]
        for name, times in sorted(self.recovery_times.items()):
            lines.append(f"{name:<30}{len(times):6}{statistics.median(times):8.1f}{max(times):9.1f}")
        return "\n".join(lines)

    def _build_schedule(self):
        failover_count, round_faults = self._options.failovers, [*FAILOVERS, *FREQUENT_FAILOVERS]
        faults = [round_faults[index % len(round_faults)] for index in range(failover_count)]
        faults += [self._restart_database] * (failover_count // FAILOVERS_PER_DATABASE_RESTART)
        self._random.shuffle(faults)
        return faults

    def _restart_database(self, cluster, active):
        self._postgres.stop()
        self._postgres.start()

    def _run_round(self, fault, active, fraction):
        """Send the messages up to `fraction` of each stream, with `fault` among them. Return the active instance."""
        stream, cluster = self._random.choice(list(self._streams)), self._cluster
        counter = self._random.choice([stream.produced_count, stream.consumed_count])
        start = counter.value
        self._set_produce_limits(fraction)
        self._wait_for_counter(counter, self._random.randint(start + 1, (start + stream.produce_limit.value) // 2))
        self.counts["during traffic"] += any(
            stream.consumed_count.value < stream.produce_limit.value for stream in self._streams
        )
        injected_at = time.monotonic()
        fault(cluster, active)
        self.counts["failovers" if fault in FAILOVERS else "database restarts"] += 1
        self._wait_for_streams()
        active, _ = cluster.wait_for_roles()
        self.recovery_times[fault.__name__.lstrip("_")].append(time.monotonic() - injected_at)
        return active

    def _set_produce_limits(self, fraction):
        for stream, message_count in self._streams.items():
            stream.produce_limit.value = int(message_count * fraction)

    def _wait_for_streams(self):
        for stream in self._streams:
            self._wait_for_counter(stream.consumed_count, stream.produce_limit.value)

    def _wait_for_counter(self, counter, message_number):
        last_value, progressed_at = counter.value, time.monotonic()
        while counter.value < message_number:
            now = time.monotonic()
            if counter.value != last_value:
                last_value, progressed_at = counter.value, now
            for stream in self._streams:
                stream.assert_clients_running()
            for node in self._shop, *self._cluster.instances.values():
                assert node.process.poll() is None, f"{node.log_path.stem} exited with status {node.process.returncode}"
            assert now < progressed_at + STALL_TIMEOUT, f"traffic has stalled: {self._describe_streams()}"
            assert now < self._started_at + self._options.time_limit, (
                f"the run exceeded --time-limit={self._options.time_limit}"
            )
            time.sleep(0.002)

    def _describe_streams(self):
        return ", ".join(
            f"{stream.queue} has {stream.produced_count.value:,} produced and {stream.consumed_count.value:,} consumed"
            for stream in self._streams
        )

    def _check_database_size(self, is_printed):
        """The files of the database also hold deleted rows until autovacuum runs, so only live rows are bounded."""
        ((log_bytes, snapshot_bytes, database_bytes),) = self._postgres.execute(_SIZES_QUERY)
        store_sizes = [(instance.data / DATA_FILE).stat().st_size for instance in self._cluster.instances.values()]
        self._max_store_bytes = max(self._max_store_bytes, *store_sizes)
        max_bytes = (MAX_LOG_MULTIPLE + 1) * max(MIN_LOG_BYTES, self._max_store_bytes)
        if is_printed:
            consumed_count = sum(stream.consumed_count.value for stream in self._streams)
            print(
                f"{time.monotonic() - self._started_at:8.0f}{consumed_count:12,}{self.counts['failovers']:11}"
                f"{log_bytes / MIB:9.1f}{snapshot_bytes / MIB:11.1f}{database_bytes / MIB:10.1f}",
                flush=True,
            )
        assert log_bytes <= max_bytes, f"the log has grown to {log_bytes / MIB:.0f} MiB"
        assert snapshot_bytes <= max_bytes, f"the snapshots have grown to {snapshot_bytes / MIB:.0f} MiB"

    def _assert_clean_final_state(self):
        active, standby = self._cluster.wait_for_roles()
        shop = self._shop.wait_until_up()
        shop.wait_for_depth("HQ", 0)
        active.wait_for_depth("SHOP1", 0)
        for stream in self._streams:
            destination = active if stream.destination == "HQ" else shop
            assert destination.get_queue(stream.queue).depth == 0, f"{stream.queue} has more messages than were put"
        for node in shop, active:
            status = node.get_status()
            assert (status.gaps, status.dead, status.failed) == (0, 0, 0), status.problems
            assert {problem.subject for problem in status.problems} <= {"high availability"}, status.problems
        for node in shop, standby, active:
            node.stop()
            assert "Traceback" not in node.log_path.read_text(), f"{node.log_path.stem} logged a traceback"
            assert not node.read_log_events("diverged store kept"), f"the store of {node.log_path.stem} diverged"
        assert_store_valid(shop, standby, active)
