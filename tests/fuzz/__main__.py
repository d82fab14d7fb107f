"""Coverage-guided fuzzing with atheris: python -m tests.fuzz [TARGET]..."""

import logging
import subprocess
import sys
import tempfile
from pathlib import Path

import atheris
import click

with atheris.instrument_imports(include=["qmgr", "qmgr_channels"]):
    from tests.fuzz import mutation
    from tests.fuzz.codec_targets import CODEC_TARGETS
    from tests.fuzz.targets import TARGETS

TARGET_NAMES = [*TARGETS, *CODEC_TARGETS]
#: An input with this prefix is used unchanged. Any other is a list of mutations of three bytes each.
RAW_PREFIX = b"\0"
MAX_MUTATIONS = 6


def run_input(name, data):
    """Run the target `name` with the fuzzer's input `data`."""
    if name in CODEC_TARGETS:
        CODEC_TARGETS[name].run_input(data)
    elif data.startswith(RAW_PREFIX):
        TARGETS[name].run_input([data[1:]])
    else:
        offsets = range(0, len(data) - 2, 3)[:MAX_MUTATIONS]
        mutations = [
            (int.from_bytes(data[offset : offset + 2]), data[offset + 2] % len(mutation.CHANGES)) for offset in offsets
        ]
        target = TARGETS[name]
        target.run_input(target.encode(mutation.mutate(target.create_valid_input(), mutations)))


def fuzz_target(name, seconds, directory):
    """Fuzz the target `name` for `seconds`, and then exit the process."""
    corpus = directory / name
    corpus.mkdir(parents=True, exist_ok=True)
    if name in CODEC_TARGETS:
        for index, data in enumerate(CODEC_TARGETS[name].valid_inputs):
            (corpus / f"valid-{index}").write_bytes(data)
    else:
        (corpus / "valid").write_bytes(RAW_PREFIX + b"".join(TARGETS[name].encode(TARGETS[name].create_valid_input())))
        (corpus / "mutated").write_bytes(b"\1\1\1")
    options = [f"-max_total_time={seconds}", f"-artifact_prefix={corpus}-", "-timeout=20", "-verbosity=0"]
    atheris.Setup([sys.argv[0], str(corpus), "-print_final_stats=1", *options], lambda data: run_input(name, data))
    atheris.Fuzz()


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(TARGET_NAMES))
@click.option("--seconds", type=click.IntRange(1), default=60, show_default=True, help="The duration for each target.")
@click.option(
    "--directory",
    type=click.Path(file_okay=False, path_type=Path),
    default=Path(tempfile.gettempdir(), "qmgr-fuzz"),
    show_default=True,
    help="The directory for the corpus and for failing inputs.",
)
@click.option("--replay", type=click.File("rb"), help="Run the targets once with this input, without fuzzing.")
def main(names, seconds, directory, replay):
    """Fuzz the named targets, or all of them, one after another."""
    logging.disable(logging.ERROR)
    if replay:
        data = replay.read()
        for name in names or TARGET_NAMES:
            run_input(name, data)
    elif len(names) == 1:
        fuzz_target(names[0], seconds, directory)
    else:
        command = [sys.executable, "-m", "tests.fuzz", f"--seconds={seconds}", f"--directory={directory}"]
        failed_names = [name for name in names or TARGET_NAMES if subprocess.run([*command, name]).returncode]
        click.echo(f"Failed: {', '.join(failed_names)}." if failed_names else "No target failed.")
        sys.exit(bool(failed_names))


main()
