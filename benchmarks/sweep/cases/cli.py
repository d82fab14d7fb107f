"""Sweep cases for the command line. Each step includes interpreter startup."""

import json
import re
import sys
from base64 import b64decode, b64encode
from functools import partial

from benchmarks.bodies import KIB, MIB
from benchmarks.cluster import Cluster
from benchmarks.servers import run_subprocess
from benchmarks.sweep.fixtures import build_local_network, build_retail_network, expect_empty, put_messages, run_command
from benchmarks.sweep.profiles import PROFILES, MessageChecker, MessageProfile
from benchmarks.sweep.trial import Case, Trial, expect_equal

_ID_PATTERN = re.compile(r"^[0-9a-f-]{36}", re.MULTILINE)


def measure_lines(trial: Trial, size: int, options: str = "") -> None:
    """Time `put --lines` with the extra `options`, and `get --all`, for lines of `size` bytes."""
    # In base64, a body is a line of `size` bytes.
    cluster, profile = trial.start_node(build_local_network()), MessageProfile(size * 3 // 4)
    specs, file = profile.create_messages(trial.size), trial.workspace.directory / "lines.txt"
    file.write_bytes(b"\n".join(b64encode(spec.body) for spec in specs))
    for run in trial.iter_runs():
        with trial.time_step("put --lines"):
            ids = run_command(cluster, "put", "ORDERS", "--lines", "--file", file, *options.format(run=run).split())
        expect_equal("number of ids", len(set(ids.read_text().split())), trial.size)
        with trial.time_step("get --all"):
            output = run_command(cluster, "get", "ORDERS", "--all")
        MessageChecker(profile, specs).check_bodies(map(b64decode, output.read_bytes().splitlines()))
        expect_empty(cluster.get_client("HQ"))


def measure_large_file(trial: Trial) -> None:
    """Time the put and get of one body of `trial.size` MiB."""
    cluster, file = trial.start_node(build_local_network()), trial.workspace.directory / "body"
    file.write_bytes(body := MessageProfile(trial.size * MIB).create_messages(1)[0].body)
    for _ in trial.iter_runs():
        with trial.time_step("put --file"):
            run_command(cluster, "put", "ORDERS", "--file", file)
        with trial.time_step("get"):
            output = run_command(cluster, "get", "ORDERS")
        expect_equal("body", output.read_bytes(), body)


def measure_json_output(trial: Trial) -> None:
    """Time `queue browse` and `get --all --json` for messages with headers."""
    cluster, profile = trial.start_node(build_local_network()), PROFILES["headers"]
    specs = profile.create_messages(trial.size)
    for _ in trial.iter_runs():
        put_messages(cluster.get_client("HQ"), specs)
        with trial.time_step("queue browse"):
            output = run_command(cluster, "queue", "browse", "ORDERS", "--limit=0")
        expect_equal("number of listed ids", len(set(_ID_PATTERN.findall(output.read_text()))), trial.size)
        with trial.time_step("get --all --json"):
            output = run_command(cluster, "get", "ORDERS", "--all", "--json")
        checker = MessageChecker(profile, specs)
        for message in map(json.loads, output.read_bytes().splitlines()):
            checker.check_message(b64decode(message["body_base64"]), message["headers"], message["key"])
        checker.check_complete()


def measure_many_shops(trial: Trial) -> None:
    """Time the listing and route commands with `trial.size` shops."""
    cluster, last_shop = trial.start_node(build_retail_network(trial.size)), f"SHOP{trial.size - 1}"
    for _ in trial.iter_runs():
        for step in "check", "channel list", "queue list", "node list", "route list":
            with trial.time_step(step):
                output = run_command(cluster, *step.split())
            expect_equal(f"mention of the last shop in {step}", last_shop in output.read_text(), True)
        with trial.time_step("route add, remove"):
            run_command(cluster, "route", "add", "order", "erp", "tills")
            run_command(cluster, "route", "remove", "order", "erp", "tills")


def measure_certificates(trial: Trial) -> None:
    """Time the renewal of the certificates of `trial.size` shops."""
    cluster = Cluster(trial.workspace, build_retail_network(trial.size), tls=True)
    certificate = trial.workspace.directory / "tls" / f"SHOP{trial.size - 1}" / "node.crt"
    for _ in trial.iter_runs():
        old_certificate = certificate.read_bytes()
        with trial.time_step("tls issue --all"):
            run_command(cluster, "tls", "issue", "--all")
        expect_equal("renewal", certificate.read_bytes() != old_certificate, True)


def measure_enrolment(trial: Trial) -> None:
    """Time an invitation and a join in a network of `trial.size` shops."""
    cluster, last_shop = Cluster(trial.workspace, build_retail_network(trial.size), tls=True), f"SHOP{trial.size - 1}"
    cluster.start("HQ")
    for run in trial.iter_runs():
        path = trial.workspace.directory / f"machine{run}" / "qmgr.toml"
        with trial.time_step("node invite"):
            code = run_command(cluster, "node", "invite", last_shop).read_text()
        with trial.time_step("join"):
            run_subprocess([sys.executable, "-m", "qmgr", "-c", path, "join", code])
        expect_equal("fetched network file", path.read_text(), cluster.config_file.read_text())


CASES = [
    Case("cli/lines/64B", partial(measure_lines, size=64), 20_000),
    Case("cli/lines/64KiB", partial(measure_lines, size=64 * KIB), 100),
    Case(
        "cli/lines/dedupe-keys",
        partial(measure_lines, size=KIB, options="--dedupe-key day{run} -H shop=7 --priority 8"),
        3000,
    ),
    Case("cli/large-file", measure_large_file, 12, "MiB"),
    Case("cli/headers", measure_json_output, 1000),
    Case("cli/many-shops", measure_many_shops, 50, "shops"),
    Case("cli/certificates", measure_certificates, 30, "shops"),
    Case("cli/enrolment", measure_enrolment, 30, "shops"),
]
