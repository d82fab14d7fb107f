"""Runs seeded fault schedules: python -m tests.simulation --count 10000"""

import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import click

from tests.simulation.runner import run_schedule


def find_failure(seed, *, has_ha):
    """Run the schedule of `seed`, and return its failure report, or None if it passes."""
    result = run_schedule(seed, has_ha=has_ha)
    return result.failure and result.format_failure()


@click.command()
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True, help="The first seed.")
@click.option("--count", type=click.IntRange(1), default=1000, show_default=True, help="How many seeds to run.")
@click.option("--jobs", type=click.IntRange(1), default=1, show_default=True, help="How many processes to use.")
@click.option(
    "--max-failures", type=click.IntRange(1), default=10, show_default=True, help="Stop after this many failures."
)
@click.option("--trace", is_flag=True, help="Run only the first seed, and print its events.")
@click.option("--ha", "has_ha", is_flag=True, help="Give one node several instances, and cause failovers.")
def main(seed, count, jobs, max_failures, trace, has_ha):
    """Run seeded schedules of faults against real nodes in one process."""
    if trace:
        result = run_schedule(seed, has_ha=has_ha)
        click.echo("\n".join([*result.scheduler.format_trace(), result.failure or "Passed."]))
        sys.exit(bool(result.failure))
    started_at, passed_count, failed_count = time.monotonic(), 0, 0
    with ProcessPoolExecutor(jobs) as pool:
        for report in pool.map(partial(find_failure, has_ha=has_ha), range(seed, seed + count), chunksize=10):
            if report:
                failed_count += 1
                click.echo(report)
            else:
                passed_count += 1
            if failed_count == max_failures:
                pool.shutdown(cancel_futures=True)
                break
            if (passed_count + failed_count) % 1000 == 0:
                click.echo(f"{passed_count + failed_count:,} of {count:,}", err=True)
    click.echo(f"{passed_count:,} passed and {failed_count:,} failed in {time.monotonic() - started_at:.0f}s.")
    sys.exit(bool(failed_count))


if __name__ == "__main__":
    main()
