"""Sweep cases for MQSC scripts on a running node."""

import json
from collections.abc import Sequence
from functools import partial

from benchmarks.cluster import format_address
from benchmarks.servers import find_free_port
from benchmarks.sweep.fixtures import build_local_network, run_command
from benchmarks.sweep.trial import Case, Trial, expect_equal
from qmgr.api.operating import ListQueues, Reload

#: Each step has a name, a script template for the index `n`, and the number of APP.* queues per index after it.
Steps = Sequence[tuple[str, str, int]]

QUEUE_STEPS: Steps = [
    ("DEFINE", "DEFINE QLOCAL(APP.{n}) MAXDEPTH(5000) DESCR('Orders of shop {n}')", 1),
    ("ALTER", "ALTER QLOCAL(APP.{n}) MAXDEPTH(9000)", 1),
    ("DISPLAY", "DISPLAY QLOCAL(APP.{n}) CURDEPTH", 1),
    ("DELETE", "DELETE QLOCAL(APP.{n})", 0),
]
SHOP_STEPS: Steps = [
    (
        "DEFINE",
        "DEFINE QLOCAL(S{n}) USAGE(XMITQ)\n"
        "DEFINE CHANNEL(HQ.TO.S{n}) CHLTYPE(SVR) XMITQ(S{n})\n"
        "DEFINE QREMOTE(APP.{n}) RNAME(PRICES) RQMNAME(S{n})",
        1,
    ),
]


def measure_scripts(trial: Trial, steps: Steps) -> None:
    """Time one script per step, which repeats the step's template `trial.size` times."""
    network, file = (
        build_local_network(address=format_address(find_free_port())),
        trial.workspace.directory / "script.mqsc",
    )
    cluster = trial.start_node(network)
    for _ in trial.iter_runs():
        cluster.write_config(network)
        cluster.get_client("HQ").call(Reload())
        for step, template, queues_per_index in steps:
            file.write_text("\n".join(template.format(n=n) for n in range(trial.size)))
            with trial.time_step(step):
                report = run_command(cluster, "mqsc", "--json", file)
            expect_equal(
                "outcomes", {result["status"] for result in json.loads(report.read_bytes())["commands"]}, {"done"}
            )
            expect_equal(
                "number of queues",
                len(cluster.get_client("HQ").call(ListQueues("APP.*"))),
                queues_per_index * trial.size,
            )


CASES = [
    Case("mqsc/queues", partial(measure_scripts, steps=QUEUE_STEPS), 50, "queues"),
    Case("mqsc/shops", partial(measure_scripts, steps=SHOP_STEPS), 30, "shops"),
]
