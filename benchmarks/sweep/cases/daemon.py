"""Sweep cases for starting, reloading and stopping a node with a large config, and for a config push."""

from benchmarks.cluster import Cluster
from benchmarks.interfaces import fleet
from benchmarks.sweep.fixtures import build_retail_network, generate_names
from benchmarks.sweep.trial import Case, Trial, expect_equal
from qmgr.api.operating import ListChannels, Reload
from qmgr.config import load_network


def measure_lifecycle(trial: Trial) -> None:
    """Time the start, reload and stop of a node whose config has `trial.size` shops."""
    network = build_retail_network(trial.size)
    cluster = Cluster(trial.workspace, network)
    for run in trial.iter_runs():
        with trial.time_step("start"):
            cluster.start("HQ")
        client = cluster.get_client("HQ")
        network["defaults"] = {"channel": {"retry_max": f"{20 + run}s"}}
        cluster.write_config(network)
        with trial.time_step("reload"):
            digest = client.call(Reload()).config_digest
        expect_equal("active config digest", digest, load_network(cluster.config_file).digest)
        expect_equal("number of channels", len(client.call(ListChannels("HQ.TO.*"))), trial.size)
        with trial.time_step("stop"):
            cluster.stop("HQ")


def measure_push(trial: Trial) -> None:
    """Time a config push to `trial.size` shops.

    Each shop parses a config that lists all shops. They share one machine here, so that cost grows quadratically.
    """
    shops = generate_names("SHOP", trial.size)
    network = fleet.build_network(shops)
    cluster = trial.start_node(network)
    cluster.start_shared(shops, processes=1)
    fleet.wait_until_current(cluster)
    for run in trial.iter_runs():
        network["classes"][f"class{run}"] = {}
        cluster.write_config(network)
        with trial.time_step("push, until all report"):
            digest = fleet.push_config(cluster)
        fleet.expect_active_config(cluster, shops, digest)


CASES = [Case("daemon/many-shops", measure_lifecycle, 100, "shops"), Case("daemon/push", measure_push, 4, "shops")]
