"""The examples of the manual's page on RabbitMQ."""

import pytest

from tests.harness.pages import run_page


@pytest.mark.slow
def test_published_message_is_read_with_the_command_line(tmp_path):
    *_, output = run_page("docs/how-to/from-rabbitmq.md", tmp_path)
    assert output.strip() == "2 x tea"
