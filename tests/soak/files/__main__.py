import random

import click

from tests.soak.directory import create_run_directory
from tests.soak.files.run import run_soak


@click.command(context_settings={"show_default": True})
@click.option("--files", type=click.IntRange(10), default=10_000)
@click.option("--seconds", type=click.IntRange(1), default=120, help="The shortest time in which to write the files.")
@click.option("--seed", type=int, default=lambda: random.randrange(10**6), help="The random seed of the kills.")
def soak(files, seconds, seed):
    """Send files from shops to a head office while killing every process at random, and compare them byte for byte."""
    with create_run_directory(seed) as directory:
        kill_counts = run_soak(directory, files, seconds, seed)
    kills = ", ".join(f"{name}: {count}" for name, count in sorted(kill_counts.items()))
    print(f"Passed: {files:,} files arrived once and intact, through {kill_counts.total()} kills ({kills}).")


soak()
