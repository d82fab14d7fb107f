import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_short_soak_passes():
    command = [sys.executable, "-m", "tests.soak", "--messages", "50000", "--kills", "5", "--cuts", "12"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert "Passed: 50,000 messages" in result.stdout, result.stdout + result.stderr
