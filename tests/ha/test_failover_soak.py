import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_short_failover_soak_passes(require_postgres):
    command = [sys.executable, "-m", "tests.soak.ha", "--messages", "20000", "--failovers", "2"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert "Passed: 20,000 messages" in result.stdout, result.stdout + result.stderr
