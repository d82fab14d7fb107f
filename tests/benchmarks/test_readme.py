"""Runs the commands in the benchmarks' README."""

from shlex import quote

import pytest

from tests.harness.pages import ROOT, run_page


@pytest.mark.slow
def test_readme_example_prints_tables(tmp_path):
    setup_script = f"export PYTHONPATH={quote(str(ROOT))}"
    (output,) = run_page("benchmarks/README.md", tmp_path, before=setup_script)
    assert "W1" in output and "W3" in output
