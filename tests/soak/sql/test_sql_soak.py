import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import databases


@pytest.mark.slow
@pytest.mark.parametrize("kind", databases.KINDS)
def test_short_sql_soak_passes(kind):
    databases.require_server(kind)
    options = ["--rows", "3000", "--shops", "1", "--seconds", "6", "--interval", "1.5", "--time-limit", "120"]
    command = [sys.executable, "-m", "tests.soak.sql", kind, *options]
    result = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert "Passed: 3,000 committed rows" in result.stdout, result.stdout + result.stderr
