"""Runs the examples of docs/how-to/search.md."""

import pytest

from tests.client.test_manual import START_NODES
from tests.harness.pages import run_page


@pytest.mark.slow
def test_search_manual_examples_run(tmp_path):
    run_page("docs/how-to/search.md", tmp_path, before=START_NODES)
