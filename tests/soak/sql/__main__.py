import random
from types import SimpleNamespace

import click

from tests.harness.databases import KINDS
from tests.soak.directory import create_run_directory
from tests.soak.sql.run import SqlSoak


@click.command(context_settings={"show_default": True})
@click.argument("database", type=click.Choice(KINDS))
@click.option("--rows", type=click.IntRange(100), default=100_000)
@click.option("--shops", type=click.IntRange(1), default=2)
@click.option("--seconds", type=click.IntRange(1), default=240, help="The period over which the rows are written.")
@click.option("--interval", type=click.FloatRange(0.1), default=3.0, help="The mean seconds between kills.")
@click.option("--time-limit", type=click.IntRange(1), default=1800, help="The maximum duration in seconds.")
@click.option("--seed", type=int, default=lambda: random.randrange(10**6), help="The random seed of the kills.")
def soak(**parameters):
    """Send rows from table to table through random kills, and check that each committed one arrives once, in order."""
    options = SimpleNamespace(**parameters)
    with create_run_directory(options.seed) as directory:
        kill_counts = SqlSoak(directory, options).run()
    kills = ", ".join(f"{count} {name}" for name, count in sorted(kill_counts.items()))
    print(f"Passed: {options.rows:,} committed rows arrived once and in order, and no other row. Killed: {kills}.")


soak()
