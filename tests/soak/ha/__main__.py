import random
from types import SimpleNamespace

import click

from tests.soak.directory import create_run_directory
from tests.soak.ha.run import FailoverSoak

#: Each failover needs a few messages of the smallest stream.
MIN_MESSAGES_PER_FAILOVER = 500


@click.command(context_settings={"show_default": True})
@click.option("--messages", type=click.IntRange(1000), default=5_000_000)
@click.option("--failovers", type=click.IntRange(1), default=200)
@click.option(
    "--size", type=click.IntRange(8), default=128, help="The body size in bytes, rounded down to a multiple of 8."
)
@click.option("--time-limit", type=click.IntRange(1), default=3600, help="The maximum duration in seconds.")
@click.option(
    "--seed", type=int, default=lambda: random.randrange(10**6), help="The random seed of the fault schedule."
)
def soak(**parameters):
    """Send messages through a node that keeps failing over, and check that each arrives once, in order and intact."""
    options = SimpleNamespace(**parameters)
    if options.messages < MIN_MESSAGES_PER_FAILOVER * options.failovers:
        raise click.UsageError(
            f"--messages={options.messages} must be at least {MIN_MESSAGES_PER_FAILOVER} times --failovers."
        )
    with create_run_directory(options.seed) as directory:
        run = FailoverSoak(directory, options)
        run.run()
    print(run.format_recovery_times())
    print(
        f"Passed: {options.messages:,} messages arrived once, in order and intact, through {run.counts['failovers']} "
        f"failovers and {run.counts['database restarts']} restarts of PostgreSQL, {run.counts['during traffic']} of "
        "them during traffic. The log and the snapshots stayed within their bounds."
    )


soak()
