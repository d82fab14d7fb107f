"""The sweep's command line."""

import signal
import sys
import time
from pathlib import Path

import click
import msgspec

from benchmarks.errors import BenchmarkError
from benchmarks.servers import raise_open_file_limit
from benchmarks.sweep.registry import CASES
from benchmarks.sweep.results import SweepResults
from benchmarks.sweep.runner import DEFAULT_RUNS, CaseRunner
from benchmarks.sweep.trial import Case
from benchmarks.workspaces import CACHE_DIRECTORY, open_workspace


def _select_cases(context: click.Context, argument: click.Parameter, patterns: tuple[str, ...]) -> list[Case]:
    for pattern in patterns:
        if not any(case.matches_pattern(pattern) for case in CASES):
            raise click.BadParameter(f"No case matches {pattern!r}. See --list.")
    return [case for case in CASES if not patterns or any(map(case.matches_pattern, patterns))]


def _run_cases(cases: list[Case], runner: CaseRunner) -> SweepResults:
    results = SweepResults("CPU time" if runner.by_cpu else "time")
    start_time = time.monotonic()
    for case in cases:
        if skip_reason := case.get_skip_reason():
            results.left_out[case.name] = skip_reason
            continue
        click.echo(f"{time.monotonic() - start_time:4.0f} s  {case.name}", err=True)
        try:
            results.rows += runner.measure(case)
        except Exception as error:
            results.failures[case.name] = str(error) if isinstance(error, BenchmarkError) else repr(error)
        except KeyboardInterrupt:
            results.failures[case.name] = "Interrupted. Later cases were not run."
            break
    return results


@click.command()
@click.argument("cases", metavar="[PATTERN]...", nargs=-1, callback=_select_cases)
@click.option("--list", "listing", is_flag=True, help="List the cases without running them.")
@click.option(
    "-r", "--runs", type=click.IntRange(1), default=DEFAULT_RUNS, show_default=True, help="The best run is reported."
)
@click.option("--scale", type=click.FloatRange(0, 100, min_open=True), default=1.0, help="Multiplies every size.")
@click.option("--cpu", "by_cpu", is_flag=True, help="Compare CPU time, for a busy machine.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
@click.option(
    "--dir",
    "directory",
    type=click.Path(file_okay=False, path_type=Path),
    default=CACHE_DIRECTORY / "sweep",
    help="Directory for the stores. Default: .cache/sweep.",
)
def main(
    cases: list[Case], listing: bool, runs: int, scale: float, by_cpu: bool, as_json: bool, directory: Path
) -> None:
    """Time each case at its base size and at ten times that size, and flag steps that cost over twelve times as much.

    A PATTERN is a case, a name prefix such as http or client/stream, or a glob such as '*/16MiB'.
    Progress goes to standard error. The exit status is 1 if a case failed; a flag is only reported.
    """
    if listing:
        click.echo("\n".join(case.name for case in cases))
        return
    # Servers run in separate sessions, so these signals must raise an exception for cleanup to stop them.
    for signal_number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(signal_number, signal.default_int_handler)
    raise_open_file_limit()
    with open_workspace(directory) as workspace:
        results = _run_cases(cases, CaseRunner(workspace, runs, scale, by_cpu))
    click.echo(msgspec.json.encode(results) if as_json else results.render_text())
    sys.exit(1 if results.failures else 0)


if __name__ == "__main__":
    main()
