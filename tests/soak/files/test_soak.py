import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_short_file_soak_passes():
    command = [sys.executable, "-m", "tests.soak.files", "--files", "200", "--seconds", "4"]
    result = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert "Passed: 200 files" in result.stdout, result.stdout + result.stderr
