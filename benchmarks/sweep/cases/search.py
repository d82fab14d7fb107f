"""Sweep cases for searches and resends, through the command line, HTTP and the console."""

import json
from contextlib import closing
from urllib.parse import urlencode

from benchmarks.sweep.cases.console import get_skip_reason, open_console
from benchmarks.sweep.cases.http import ApiConnection, HttpNode
from benchmarks.sweep.fixtures import build_local_network, run_command
from benchmarks.sweep.trial import Case, Trial, expect_equal
from qmgr import Client, Outgoing
from qmgr.api.operating import ChangeMessages

QUEUES = ("ORDERS", "COPIES")


def put_orders(client: Client, count: int) -> tuple[str, dict[str, str]]:
    """Put `count` numbered orders. Return the id of the last, and by parameter the conditions that only it meets."""
    orders = [Outgoing(f"заказ {number};".encode(), {"headers": {"order_id": number}}) for number in range(count)]
    conditions = {"selector": f"order_id = {count - 1}", "contains": f"заказ {count - 1};"}
    return client.put_many("ORDERS", orders)[-1], conditions


def measure_cli(trial: Trial) -> None:
    """Time `message search` by header and by body, and `message resend` of the whole queue."""
    cluster = trial.start_node(build_local_network(QUEUES))
    client = cluster.get_client("HQ")
    last_id, conditions = put_orders(client, trial.size)
    for _ in trial.iter_runs():
        for option, value in zip(("--where", "--contains"), conditions.values(), strict=True):
            with trial.time_step(f"search {option}"):
                output = run_command(cluster, "message", "search", option, value, "--json")
            expect_equal("ids", [message["id"] for message in json.loads(output.read_bytes())], [last_id])
        with trial.time_step("resend"):
            run_command(cluster, "message", "resend", "--queue", "ORDERS", "--to", "COPIES")
        expect_equal("number of copies", client.call(ChangeMessages("delete", "COPIES")).count, trial.size)


def measure_http(trial: Trial) -> None:
    """Time all pages of `GET /v1/search` by header and by body, and of `POST /v1/resend`."""
    node = HttpNode(trial, build_local_network(QUEUES))
    last_id, conditions = put_orders(node.client, trial.size)
    with closing(ApiConnection(node)) as connection:
        for _ in trial.iter_runs():
            for name, value in conditions.items():
                query, found_ids = {name: value}, []
                with trial.time_step(f"search by {name}"):
                    while query.get("after", "") is not None:
                        page = json.loads(connection.send_request(f"GET /v1/search?{urlencode(query)}")[0])
                        found_ids += [message["id"] for message in page["messages"]]
                        query["after"] = page["next"]
                expect_equal("ids", found_ids, [last_id])
            body = {"queue": "ORDERS", "to": "COPIES"}
            with trial.time_step("resend"):
                while body.get("after", "") is not None:
                    reply = connection.send_request("POST /v1/resend", json.dumps(body).encode())[0]
                    body["after"] = json.loads(reply)["next"]
            expect_equal("number of copies", node.client.call(ChangeMessages("delete", "COPIES")).count, trial.size)


def measure_console(trial: Trial) -> None:
    """Time the console's search page until it shows the one match."""
    node = HttpNode(trial, build_local_network())
    last_id, conditions = put_orders(node.client, trial.size)
    with open_console(node) as page:
        for _ in trial.iter_runs():
            for name, value in conditions.items():
                with trial.time_step(f"search by {name}"):
                    page.goto(f"http://{node.address}/#/search?{urlencode({name: value})}")
                    page.locator(f"main:has(input[name={name}][value])", has_text=last_id).wait_for()


CASES = [
    Case("search/cli", measure_cli, 10_000),
    Case("search/http", measure_http, 10_000),
    Case("search/console", measure_console, 10_000, "messages", get_skip_reason),
]
