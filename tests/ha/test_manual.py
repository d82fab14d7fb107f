"""Runs the rehearsal in the manual's page on high availability."""

from shlex import quote

import pytest
from psycopg.conninfo import make_conninfo

from tests.harness.ha import create_database
from tests.harness.pages import run_page

#: The page has read the only message, so any remaining one is a duplicate.
FINAL_CHECK = "qmgr --instance a get ORDERS && exit 1 || test $? = 4"


@pytest.mark.slow
def test_rehearsal_keeps_the_message_of_a_lost_instance(postgres, tmp_path):
    # `run_page` would replace the port of a URL.
    connection_string = make_conninfo(postgres.get_connection_string(), dbname=create_database(postgres))
    run_page(
        "docs/how-to/ha.md", tmp_path, before=f"export QMGR_POSTGRES={quote(connection_string)}", after=FINAL_CHECK
    )
