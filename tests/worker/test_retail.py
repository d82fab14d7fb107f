"""Runs the example application through the steps of the tutorial."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from shlex import quote

import pytest

from tests.handlers.bus import change_messages, list_queue_messages, wait_for_copy
from tests.harness import pages, wait_until
from tests.harness.databases import Database, PostgresServer
from tests.harness.files import FAST_RETRIES
from tests.harness.nodes import QMGR

EXAMPLE = Path(__file__).parents[2] / "examples" / "retail"
TILLS = ["till1", "till2", "till3"]
COPY_EXAMPLE = f"""mkdir -p examples/retail && cp {quote(str(EXAMPLE))}/*.{{py,toml}} examples/retail
    sed -i 's/^address = .*/address = "127.0.0.1:14140"/' examples/retail/qmgr.toml"""


@pytest.fixture
def retail_network(network, monkeypatch):
    text = (EXAMPLE / "qmgr.toml").read_text().replace("127.0.0.1:14140", "<HQ>") + FAST_RETRIES
    if "RETAIL_DATABASE" in os.environ:
        text = text.replace('"sqlite:///{system}.db"', '{ env = "RETAIL_DATABASE" }')
    retail_network = network(text)
    monkeypatch.chdir(retail_network.directory)
    run_clerk("init", input=retail_network["HQ"].run_cli("sql", "schema", "erp").stdout)
    return retail_network


@pytest.fixture
def postgres(require_postgres):
    """A server with a database for each system."""
    with PostgresServer() as server:
        for system in ("erp", *TILLS):
            server.execute(f"CREATE DATABASE {system}")
        yield server


@pytest.fixture
def erp_database(postgres, monkeypatch):
    """Makes a later `retail_network` use PostgreSQL."""
    monkeypatch.setenv("RETAIL_DATABASE", postgres.get_connection_string(database="{system}"))
    return Database("postgresql", postgres.get_connection_string(database="erp"))


@pytest.fixture
def start_worker():
    processes = []

    def start_process(*arguments):
        processes.append(subprocess.Popen([*QMGR, "work", *arguments]))
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.wait()


def run_clerk(*arguments, input=""):
    return subprocess.check_output([sys.executable, EXAMPLE / "clerk.py", *arguments], input=input, text=True)


@pytest.mark.slow
def test_catalogue_is_published_and_order_is_retried_until_product_arrives(retail_network, start_worker):
    hq, shop, *_ = retail_network.start("HQ", "SHOP1", "SHOP2", "SHOP3")
    for till in TILLS:
        start_worker(f"{EXAMPLE}/shop.py:{till}")

    run_clerk("product", "erp", "TEA", "Green tea")
    run_clerk("price", "TEA", "450")
    run_clerk("product", "till1", "RYE", "Rye bread")
    run_clerk("order", "till1", "S1-2", "RYE", "2")
    hq.wait_for_depth("erp", 2)
    assert [message.message_class for message in list_queue_messages(hq, "erp")] == ["order", "product"]

    worker = start_worker(f"{EXAMPLE}/head_office.py", "--disable", "product")
    retry_state = {"remote_status": "awaiting_processing", "reason": "the product RYE has not arrived yet"}
    wait_for_copy(shop, "S1-2", "erp", **retry_state)
    wait_until(lambda: list_queue_messages(hq, "erp", status="no_handler"))
    worker.terminate()
    assert worker.wait() == 0
    start_worker(f"{EXAMPLE}/head_office.py")
    change_messages(hq, "retry", "erp")
    wait_for_copy(shop, "S1-2", "erp", remote_status="processed")

    assert run_clerk("show", "erp") == "RYE: Rye bread, 2 sold\nTEA: Green tea, 4.50\n"
    for till in TILLS:
        wait_until(lambda till=till: "TEA: Green tea, 4.50\n" in run_clerk("show", till))


@pytest.mark.slow
def test_price_is_read_only_after_its_slow_commit(erp_database, retail_network, start_worker):
    retail_network.start("HQ", "SHOP1")
    start_worker(f"{EXAMPLE}/head_office.py")
    start_worker(f"{EXAMPLE}/shop.py:till1")
    run_clerk("product", "erp", "TEA", "Green tea")
    run_clerk("price", "TEA", "450")
    wait_until(lambda: "4.50" in run_clerk("show", "till1"))
    erp_database.execute(
        "CREATE FUNCTION delay_commit() RETURNS trigger LANGUAGE plpgsql "
        "AS 'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NULL; END'",
        "CREATE CONSTRAINT TRIGGER delay_commit AFTER UPDATE ON products INITIALLY DEFERRED "
        "FOR EACH ROW EXECUTE FUNCTION delay_commit()",
    )
    with ThreadPoolExecutor(1) as pool, erp_database.engine.begin() as connection:
        connection.exec_driver_sql("SELECT pg_advisory_xact_lock(1)")
        price_change = pool.submit(run_clerk, "price", "TEA", "500")
        wait_until(lambda: erp_database.execute("SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"))
        # A registration that preceded the commit would be handled before this later one, and would publish 450.
        run_clerk("product", "erp", "RYE", "Rye bread")
        wait_until(lambda: "RYE" in run_clerk("show", "till1"))
    price_change.result()
    wait_until(lambda: "TEA: Green tea, 5.00" in run_clerk("show", "till1"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_tutorial_commands_run(tmp_path, monkeypatch, request, kind):
    setup_script = COPY_EXAMPLE
    if kind == "postgresql":
        url = request.getfixturevalue("postgres").get_connection_string(database="{system}")
        (block,) = (block for block in pages.read_blocks("docs/tutorial/retail.md") if "RETAIL_DATABASE" in block.text)
        # `run_page` replaces the ports in a script.
        monkeypatch.setenv("SERVER_URL", url)
        switch_script = block.text.replace("'postgresql://USER:PASSWORD@HOST/{system}'", "$SERVER_URL")
        setup_script += f"\ncd examples/retail\n{switch_script}cd ../.."
    monkeypatch.setattr(
        pages, "READ_ONLY_COMMAND", re.compile(f"{pages.READ_ONLY_COMMAND.pattern}|python clerk.py show")
    )
    pages.run_page("docs/tutorial/retail.md", tmp_path, before=setup_script, after="test ! -e var")


def test_tutorial_code_matches_example_source():
    source = {line.strip() for path in EXAMPLE.glob("*.py") for line in path.read_text().splitlines()}
    quoted_blocks = [block.text for block in pages.read_blocks("docs/tutorial/retail.md") if block.language == "python"]
    assert quoted_blocks
    assert not {line.strip() for text in quoted_blocks for line in text.splitlines()} - source - {"..."}


@pytest.mark.slow
def test_routes_page_runs_against_example(tmp_path):
    setup_script = f"""{COPY_EXAMPLE}
        cd examples/retail
        qmgr sql schema erp | python clerk.py init
        for node in HQ SHOP1 SHOP2; do qmgr -n $node run 2>$node.log & done
        for node in HQ SHOP1 SHOP2; do qmgr -n $node status --wait 40; done
        qmgr route remove price erp tills
        echo 450 > price.json
        for n in 1 2; do qmgr -n SHOP$n get till$n --wait 60 & done
    """
    assert "Added the route" in pages.run_page("docs/concepts/routes.md", tmp_path, before=setup_script)[0]


@pytest.mark.slow
def test_redelivered_order_is_applied_once(retail_network, start_worker, monkeypatch):
    hq, shop = retail_network.start("HQ", "SHOP1")
    shop.client.publish("product", b'{"sku": "RYE", "name": "Rye bread"}', source="till1", priority=9)
    hq.wait_for_depth("erp", 1)
    order_id = shop.client.publish("order", b'{"number": "1", "sku": "RYE", "quantity": 2}', source="till1")
    hq.wait_for_depth("erp", 2)

    # A worker that exits between its database's commit and its ack.
    crash_script = "import head_office as h, os, qmgr; p, o = qmgr.connect(node='HQ').get('erp', 2); "
    crash_script += "h.app.incoming_handlers['product'].function(p); h.receive_order(o); os._exit(0)"
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLE))
    subprocess.run([sys.executable, "-c", crash_script], check=True)
    start_worker("head_office")
    wait_for_copy(shop, order_id, "erp", remote_status="processed")
    assert run_clerk("show", "erp") == "RYE: Rye bread, 2 sold\n"
