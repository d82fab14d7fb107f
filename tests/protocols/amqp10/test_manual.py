"""The example of the manual's page on JMS."""

from shlex import quote

import pytest

from tests.harness.amqp_clients import get_client_directory
from tests.harness.pages import ROOT, run_page


@pytest.mark.slow
def test_spring_jms_example_prints_its_invoice(tmp_path):
    get_client_directory("jms", "java")
    setup_script = f"CHECKOUT={quote(str(ROOT))}; export JDK_JAVA_OPTIONS=-XX:TieredStopAtLevel=1"
    *_, output = run_page("docs/how-to/jms.md", tmp_path, before=setup_script)
    assert output == "invoice for 2 x tea\n"
