"""The command line of `python -m benchmarks`."""

import signal
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import click

from benchmarks.errors import BenchmarkError
from benchmarks.report.chart import render_chart
from benchmarks.report.results import read_results
from benchmarks.report.tables import render_table, render_tables
from benchmarks.runner import DEFAULT_RUNS, DEFAULT_SECONDS, Plan, Runner
from benchmarks.sync_check import PUT_COUNT, check_syncs
from benchmarks.systems.java_clients import LOAD_PROGRAMS
from benchmarks.systems.programs import PROGRAMS
from benchmarks.systems.registry import QMGR_HA, SYSTEMS, System
from benchmarks.workloads.registry import LONG_WORKLOADS, WORKLOADS, PairStep
from benchmarks.workspaces import CACHE_DIRECTORY

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def _create_names_option(short_name: str, long_name: str, choices: Iterable[str], description: str = "") -> Decorator:
    """Create an option that accepts names from `choices`, either repeated or comma-separated."""
    choice = click.Choice(list(choices), case_sensitive=False)

    def parse_names(context: click.Context, option: click.Parameter, values: Sequence[str]) -> list[str]:
        names = {choice.convert(name.strip(), option, context) for value in values for name in value.split(",")}
        return [name for name in choice.choices if name in names]

    help_text = f"{description}Any of {', '.join(choice.choices)}. Default: all."
    return click.option(short_name, long_name, multiple=True, metavar="NAME,...", callback=parse_names, help=help_text)


_systems_option = _create_names_option("-s", "--systems", SYSTEMS)
_directory_option = click.option(
    "--dir",
    "directory",
    type=click.Path(file_okay=False, path_type=Path),
    default=CACHE_DIRECTORY / "bench",
    help="Directory for the stores. It must be on the disk to measure, not a tmpfs. Default: .cache/bench.",
)
_results_argument = click.argument("results", type=click.Path(exists=True, dir_okay=False, path_type=Path))
_start_time = time.monotonic()


@click.group(invoke_without_command=True)
@_create_names_option("-w", "--workloads", WORKLOADS)
@_systems_option
@_create_names_option("-n", "--no-sync-workloads", WORKLOADS, "The workloads of the systems that do not sync. ")
@click.option(
    "-r", "--runs", type=click.IntRange(1), default=DEFAULT_RUNS, show_default=True, help="Runs per workload."
)
@click.option(
    "--long-runs",
    type=click.IntRange(1),
    default=1,
    show_default=True,
    help=f"Runs of {', '.join(sorted(LONG_WORKLOADS))}, instead of --runs.",
)
@click.option(
    "--seconds",
    type=click.FloatRange(0.01, 30),
    default=DEFAULT_SECONDS,
    show_default=True,
    help="The duration for which each system's message count is calibrated.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
@_directory_option
@click.pass_context
def benchmarks(
    context: click.Context,
    workloads: list[str],
    systems: list[str],
    no_sync_workloads: list[str],
    runs: int,
    long_runs: int,
    seconds: float,
    as_json: bool,
    directory: Path,
) -> None:
    """Measure qmgr and its peers side by side, checking that every message arrives once and in order.

    \b
    W1 stream           W5 blocking callers     W9 mixed stream
    W2 drain            W6 a bad link           W10 drain of unbatched puts
    W3 latency          W7 a hub with 300 shops W11 one ordering key
    W4 large messages   W8 fan-out to 300       backlog: a million queued messages
    W12 AMQP 0-9-1, with PerfTest               W13 JMS, with Qpid JMS
    W14 mixed stream, replicated                W15 failover
    W16 bridges: files, directory to directory; rows, table to table
    trickle: latency at a steady rate of puts
    slow-sync: 64 blocking callers with 5 ms added to each sync
    options: W1 with headers, keys, dedupe keys, priorities, TLS, a hop, a route

    Progress goes to standard error. The exit status is 1 if a run failed; a missed target is only reported.
    """
    if context.invoked_subcommand:
        return
    plan = Plan(
        _find_installed_workloads(workloads),
        _find_installed_systems(systems),
        directory,
        runs=runs,
        long_runs=long_runs,
        seconds=seconds,
        no_sync_workloads=no_sync_workloads,
    )
    results = Runner(plan, _print_progress).run()
    click.echo(results.encode() if as_json else render_tables(results))
    context.exit(1 if results.failures else 0)


@benchmarks.command()
@click.argument("peers", nargs=-1, type=click.Choice(list(PROGRAMS)))
def install(peers: Sequence[str]) -> None:
    """Install missing peers under .cache/peers and, without PEERS, the Java clients under .cache/amqp.

    NATS needs go, RabbitMQ needs micromamba, and Artemis and the clients need mvn and java.
    """
    failures = []
    for program in (PROGRAMS[name] for name in peers or PROGRAMS):
        try:
            if not program.find_path():
                _print_progress(f"installing {program.name}")
                program.install()
            click.echo(program.get_path())
        except BenchmarkError as error:
            failures.append(str(error))
    for load_program in () if peers else LOAD_PROGRAMS:
        try:
            load_program.install()
            click.echo(load_program.library_directory)
        except BenchmarkError as error:
            failures.append(str(error))
    if failures:
        raise BenchmarkError("\n".join(failures))


@benchmarks.command()
@_systems_option
@_directory_option
def syncs(systems: list[str], directory: Path) -> None:
    """Check with strace which systems sync before they confirm."""
    checks = []
    for system in _find_installed_systems(systems):
        _print_progress(f"tracing {system.name}")
        checks.append(check_syncs(system, directory))
    headers = "System", "Puts synced before confirmed>", f"Syncs on B for {PUT_COUNT} messages>", "Syncs"
    rows = [
        (
            check.system,
            f"{check.synced_put_count} of {PUT_COUNT}",
            str(check.syncs_on_b),
            "yes" if check.observed else "no",
        )
        for check in checks
    ]
    click.echo(render_table(headers, rows))
    if mislabeled_systems := [check.system for check in checks if check.observed != check.claimed]:
        raise BenchmarkError(
            f"The trace contradicts `syncs` of {', '.join(mislabeled_systems)} in systems/registry.py."
        )


@benchmarks.command()
@_results_argument
def show(results: Path) -> None:
    """Print the tables of a run saved with --json."""
    click.echo(render_tables(read_results(results)))


@benchmarks.command()
@_results_argument
def chart(results: Path) -> None:
    """Print an SVG chart of a run saved with --json."""
    click.echo(render_chart(read_results(results)), nl=False)


def _find_installed_systems(names: Sequence[str]) -> list[System]:
    """Return the systems in `names`, raising if one is not installed.

    If `names` is empty, return all installed systems.
    """
    systems = []
    for system in (SYSTEMS[name] for name in names or SYSTEMS):
        try:
            system.check_installed()
            systems.append(system)
        except BenchmarkError as error:
            if names:
                raise
            _print_progress(f"skipping {system.name}: {error}")
    return systems


def _find_installed_workloads(names: Sequence[str]) -> list[str]:
    """Return `names`, raising if the client of one is not installed. If it is empty, return all that can run."""
    workloads = []
    for name in names or WORKLOADS:
        try:
            for step in WORKLOADS[name]:
                if isinstance(step, PairStep) and step.load_program:
                    step.load_program.check_installed()
                if isinstance(step, PairStep) and step.is_replicated:
                    _check_postgres_installed()
            workloads.append(name)
        except BenchmarkError as error:
            if names:
                raise BenchmarkError(f"Cannot run {name}. {error}") from None
            _print_progress(f"skipping {name}: {error}")
    return workloads


def _check_postgres_installed() -> None:
    QMGR_HA.check_installed()
    # It imports psycopg, which the other workloads do not need.
    from qmgr.demo.postgres import find_postgres_programs

    if find_postgres_programs() is None:
        raise BenchmarkError("PostgreSQL's server programs are not installed. On Debian, run: apt install postgresql")


def _print_progress(line: str) -> None:
    click.echo(f"{time.monotonic() - _start_time:4.0f} s  {line}", err=True)


def main() -> None:
    """Run the command line and report a `BenchmarkError` or `OSError` without a traceback."""
    # Servers run in separate sessions, so these signals must raise an exception for cleanup to stop them.
    for signal_number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(signal_number, signal.default_int_handler)
    try:
        benchmarks(prog_name="python -m benchmarks")
    except (BenchmarkError, OSError) as error:
        sys.exit(f"Error: {error}")
