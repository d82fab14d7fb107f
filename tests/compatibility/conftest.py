import subprocess
import tarfile
from io import BytesIO
from pathlib import Path

import pytest

RELEASE_0_1_0 = "ded7fc0"


@pytest.fixture(scope="session")
def release_directory(tmp_path_factory):
    command = ["git", "-C", str(Path(__file__).parents[2]), "archive", RELEASE_0_1_0, "qmgr", "channels"]
    try:
        archive_result = subprocess.run(command, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"the git history does not have release 0.1.0 (commit {RELEASE_0_1_0})")
    directory = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=BytesIO(archive_result.stdout)) as archive:
        archive.extractall(directory, filter="data")
    return directory
