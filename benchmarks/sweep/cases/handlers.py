"""Sweep cases for `qmgr work`. The handlers republish each body, so that a case can verify what they received."""

from functools import partial

import qmgr
from benchmarks.cluster import Cluster
from benchmarks.servers import wait_until
from benchmarks.sweep.fixtures import build_command, build_local_network, expect_empty, publish_orders
from benchmarks.sweep.profiles import DEFAULT_PROFILE, MessageProfile, MessageSpec, create_profile_cases
from benchmarks.sweep.trial import Case, Trial, expect_equal
from benchmarks.workspaces import REPOSITORY_ROOT
from qmgr.api.operating import ListQueues

sync_app, async_app = qmgr.App("erp"), qmgr.App("erp")


@sync_app.incoming("order")
@sync_app.outgoing("Invoice")
def create_invoice(message: qmgr.Message) -> qmgr.Publication:
    """Republish the message's body as an invoice."""
    return qmgr.Publication("invoice", message.body)


@async_app.incoming("order")
async def create_invoice_async(message: qmgr.Message) -> qmgr.Publication:
    """Republish the message's body as an invoice, from an async handler."""
    return qmgr.Publication("invoice", message.body)


def _start_worker(trial: Trial, app: str, concurrency: int) -> Cluster:
    cluster = trial.start_node(build_local_network())
    command = build_command(cluster, "work", app, f"--concurrency={concurrency}")
    worker = trial.workspace.start_server("worker", command, {"PYTHONPATH": str(REPOSITORY_ROOT)})
    worker.wait_until(lambda: cluster.get_client("HQ").call(ListQueues("erp"))[0].consumers)
    return cluster


def _wait_until_empty(cluster: Cluster, queue: str) -> None:
    wait_until(lambda: not cluster.get_depth("HQ", queue), f"{queue} to empty", interval=0.005)


def _expect_invoices(client: qmgr.Client, specs: list[MessageSpec]) -> None:
    bodies: list[bytes] = []
    while messages := client.get("till", 1000):
        bodies += [message.body for message in messages]
        client.ack(messages)
    expect_equal("invoices", sorted(bodies), sorted(spec.body for spec in specs))
    expect_empty(client)


def measure_republish(trial: Trial, profile: MessageProfile, app: str = "sync_app", concurrency: int = 1) -> None:
    """Time orders from their publication until the handler of `app` has republished them all."""
    cluster, specs = _start_worker(trial, f"{__name__}:{app}", concurrency), profile.create_messages(trial.size)
    for _ in trial.iter_runs():
        with trial.time_step("publish, handle, publish"):
            publish_orders(cluster.get_client("HQ"), specs)
            _wait_until_empty(cluster, "erp")
        _expect_invoices(cluster.get_client("HQ"), specs)


def measure_no_op_handler(trial: Trial, profile: MessageProfile) -> None:
    """Time orders from their publication until a no-op handler has processed them all."""
    cluster, specs = (
        _start_worker(trial, "benchmarks.interfaces.handlers:sync_app", 1),
        profile.create_messages(trial.size),
    )
    for _ in trial.iter_runs():
        with trial.time_step("publish, handle"):
            publish_orders(cluster.get_client("HQ"), specs)
            _wait_until_empty(cluster, "erp")
        expect_empty(cluster.get_client("HQ"))


def measure_registrations(trial: Trial) -> None:
    """Time registrations until the outgoing handler has published them all."""
    cluster, specs = _start_worker(trial, f"{__name__}:sync_app", 1), DEFAULT_PROFILE.create_messages(trial.size)
    for _ in trial.iter_runs():
        with trial.time_step("register, handle, publish"):
            cluster.get_client("HQ").register_many("Invoice", [spec.body for spec in specs], source="erp")
            _wait_until_empty(cluster, "erp.OUTBOX")
        _expect_invoices(cluster.get_client("HQ"), specs)


CASES = [
    *create_profile_cases(
        "handlers/consume",
        measure_no_op_handler,
        {"64B": 8000, "1KiB": 4000, "keys": 4000, "one-key": 4000, "priorities": 4000},
    ),
    *create_profile_cases("handlers/republish", measure_republish, {"1KiB": 800, "64KiB": 100, "16MiB": 1}),
    *create_profile_cases("handlers/threads", partial(measure_republish, concurrency=8), {"keys": 800}),
    *create_profile_cases(
        "handlers/async", partial(measure_republish, app="async_app", concurrency=8), {"headers": 800}
    ),
    Case("handlers/registrations", measure_registrations, 800),
]
