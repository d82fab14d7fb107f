"""The registry of systems that can be measured."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module

from benchmarks.errors import BenchmarkError
from benchmarks.strace import build_delay_command
from benchmarks.systems.driver import Pair
from benchmarks.systems.java_clients import JMS_LOAD, LOAD_PROGRAMS, PERF_TEST, LoadProgram
from benchmarks.systems.programs import ARTEMIS, NATS, RABBITMQ, Program
from benchmarks.workspaces import Workspace, Wrapper

QMGR = "qmgr"


@dataclass(frozen=True, eq=False)
class System:
    """A broker in one configuration. `options` are passed to its driver, and `program` is None for qmgr."""

    name: str
    syncs: bool
    """Whether it syncs to disk before it confirms. `python -m benchmarks syncs` checks the claim."""
    driver: str
    """`module:class` of its Pair, imported lazily so that measuring only qmgr requires no peer's client library."""
    options: Mapping[str, object] = field(default_factory=dict)
    program: Program | None = None
    warm_up_count: int = 0
    """The number of messages to transfer before measuring, so that the system reaches full speed."""
    wrapper: Wrapper | None = None
    """Replaces the workspace's prefix for the servers' commands."""
    load_programs: tuple[LoadProgram, ...] = ()
    """The Java clients with which it is measured."""
    replicated: "System | None" = None
    """Its configuration for W14 and W15, whose driver is a `ReplicaSet`."""

    @property
    def module(self) -> str:
        return f"benchmarks.systems.{self.driver.partition(':')[0]}"

    def check_installed(self) -> None:
        """Raise `BenchmarkError` if the server or its client library is not installed."""
        if self.program:
            self.program.get_path()
        try:
            import_module(self.module)
        except ModuleNotFoundError as error:
            raise BenchmarkError(f"Python has no {error.name}. Run: pip install -e '.[bench,ha]'") from None

    def start(self, workspace: Workspace) -> Pair:
        """Start a pair of this system's nodes in `workspace`."""
        create_pair: Callable[..., Pair] = pkgutil.resolve_name(f"benchmarks.systems.{self.driver}")
        return create_pair(replace(workspace, wrapper=self.wrapper or workspace.wrapper), **self.options)


def _create_option_system(name: str) -> System:
    return System(f"{QMGR}+{name}", True, "qmgr:QmgrPair", {"option": name})


QMGR_HA = System(f"{QMGR}-ha", True, "qmgr_ha:QmgrReplicaSet")
_NATS_CLUSTER = System("nats-sync-r3", True, "nats_cluster:NatsCluster", program=NATS)
_RABBITMQ_CLUSTER = System("rabbitmq-quorum-r3", True, "rabbitmq_cluster:RabbitCluster", program=RABBITMQ)

SYSTEMS = {
    system.name: system
    for system in (
        System(QMGR, True, "qmgr:QmgrPair", load_programs=LOAD_PROGRAMS, replicated=QMGR_HA),
        System("nats-sync", True, "nats:NatsPair", {"sync": True}, NATS, replicated=_NATS_CLUSTER),
        System(
            "rabbitmq-quorum",
            True,
            "rabbitmq:RabbitPair",
            {"queue_type": "quorum"},
            RABBITMQ,
            load_programs=(PERF_TEST,),
            replicated=_RABBITMQ_CLUSTER,
        ),
        System(
            "artemis", True, "artemis:ArtemisPair", program=ARTEMIS, warm_up_count=120_000, load_programs=(JMS_LOAD,)
        ),
        System("nats", False, "nats:NatsPair", {"sync": False}, NATS),
        System(
            "rabbitmq-classic",
            False,
            "rabbitmq:RabbitPair",
            {"queue_type": "classic"},
            RABBITMQ,
            load_programs=(PERF_TEST,),
        ),
    )
}

OPTIONS = tuple(map(_create_option_system, ("headers", "keys", "dedupe-keys", "priorities", "tls", "hop", "publish")))
"""Variants of qmgr that each enable one option."""

ONE_KEY_SYSTEMS = tuple(map(_create_option_system, ("one-key", "one-key-handler")))
"""Variants of qmgr that put one ordering key on every message, and read with `consume` or with a handler."""

SLOW_SYNC_SYSTEM = System(f"{QMGR}+slow-sync", True, "qmgr:QmgrPair", wrapper=build_delay_command)
"""The variant of qmgr whose syncs are delayed on both nodes."""
