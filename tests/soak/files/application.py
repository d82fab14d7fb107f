"""The applications of the soak, which may be killed at any point: `python -m tests.soak.files.application`.

Each keeps its progress in the file system with atomic renames, so that it is itself exactly once.
"""

import os
import random
import sys
import time
from pathlib import Path

SETTLE_TIME = 0.2
_NAME_FORMATS = ["sale-{}.xml", "чек {} 'a' \"b\".csv", os.fsdecode(b"caf\xe9-{}")]


def build_name(shop, index):
    """Every tenth file of every shop has the same name."""
    return "sales.xml" if index % 20 < 2 else _NAME_FORMATS[index % 3].format(f"{shop}-{index}")


def build_body(shop, index):
    rng = random.Random(f"{shop}-{index}")
    size = rng.randrange(3 << 20) if index % 500 == 499 else rng.randrange(20_000)
    return f"{shop}-{index}\n".encode() + rng.randbytes(size)


def run_till(shop, spool_directory, directory, interval):
    """Move the files of `spool_directory`, which are named by index, into `directory`."""
    for index in sorted(map(int, os.listdir(spool_directory))):
        path = directory / build_name(shop, index)
        while path.exists():
            time.sleep(0.01)
        os.rename(spool_directory / str(index), path)
        time.sleep(interval)


def write_in_place(path, body):
    """Write `body` under its final name, with a pause that outlasts the source's `settle_time`."""
    with path.open("xb", buffering=0) as file:
        file.write(body[: len(body) // 2])
        time.sleep(3 * SETTLE_TIME)
        file.write(body[len(body) // 2 :])


def run_importer(directory, archive_directory):
    """Take each file of `directory` as soon as it appears, into a subdirectory that keeps its name."""
    while True:
        for name in os.listdir(directory):
            if not name.startswith("."):
                subdirectory = archive_directory / os.urandom(8).hex()
                subdirectory.mkdir()
                os.rename(directory / name, subdirectory / name)
        time.sleep(0.002)


if __name__ == "__main__":
    if sys.argv[1] == "till":
        run_till(sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4]), float(sys.argv[5]))
    else:
        run_importer(Path(sys.argv[2]), Path(sys.argv[3]))
