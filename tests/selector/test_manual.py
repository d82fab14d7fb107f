"""Runs the examples of selectors.md."""

import pytest

from tests.client.test_manual import START_NODES
from tests.harness.pages import run_page


@pytest.mark.slow
def test_selector_manual_examples_run(tmp_path):
    assert run_page("docs/how-to/selectors.md", tmp_path, before=START_NODES)[0] == "coffee\n"
