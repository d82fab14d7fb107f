import random
from types import SimpleNamespace

import click

from tests.soak.directory import create_run_directory
from tests.soak.run import Soak


@click.command(context_settings={"show_default": True})
@click.option("--messages", type=click.IntRange(10_000), default=10_000_000)
@click.option("--kills", type=click.IntRange(0), default=500, help="The number of times to kill a daemon.")
@click.option("--cuts", type=click.IntRange(10), default=500, help="The number of forced disconnects.")
@click.option(
    "--size", type=click.IntRange(8), default=128, help="The body size in bytes, rounded down to a multiple of 8."
)
@click.option("--time-limit", type=click.IntRange(1), default=1800, help="The maximum duration in seconds.")
@click.option(
    "--seed", type=int, default=lambda: random.randrange(10**6), help="The random seed of the fault schedule."
)
def soak(**parameters):
    """Send messages over TLS while injecting faults, and check that each arrives once, in order and intact."""
    options = SimpleNamespace(**parameters)
    if options.messages < 10 * (options.kills + options.cuts):
        raise click.UsageError(
            f"--messages={options.messages} must be at least 10 times the sum of --kills and --cuts."
        )
    with create_run_directory(options.seed) as directory:
        run = Soak(directory, options)
        run.run()
    counts = run.fault_counts
    print(
        f"Passed: {options.messages:,} messages arrived once, in order and intact, through {counts['kill']} kills and "
        f"{counts['cut']} cuts, {counts['during traffic']} of them during traffic. Memory and store sizes were stable."
    )


soak()
