"""The operators' endpoints for channels, messages and routes."""

from tests.protocols.http.fixtures import assert_success, parse_problem


def test_stop_show_and_start_channel(server):
    path = "/v1/channels/HQ.TO.*"
    assert [item["state"] for item in assert_success(server.operator.post(f"{path}/stop?force=true"))] == ["stopped"]
    assert assert_success(server.reader.get(path))[0]["transitions"][-1]["state"] == "stopped"
    assert assert_success(server.reader.get("/v1/status"))["channels"]["stopped"] == 1
    assert assert_success(server.operator.post(f"{path}/start"))[0]["state"] != "stopped"
    assert assert_success(server.operator.post(f"{path}/ping"))[0]["error"]
    assert assert_success(server.operator.post(f"{path}/replay?since=2020-01-01T00:00:00Z"))["count"] == 0
    assert any(event["who"].startswith("token operate") for event in server.node.read_log_events("operator request"))


def test_list_show_and_delete_messages(server):
    ids = server.node.client.put_many("ORDERS", [b"a", b"b", b"\xff"], headers={"n": 1})
    first_page = assert_success(server.reader.get("/v1/queues/ORDERS/messages?limit=2"))
    second_page = assert_success(server.reader.get("/v1/queues/ORDERS/messages", params={"after": first_page["next"]}))
    assert [message["id"] for message in first_page["messages"] + second_page["messages"]] == ids
    (stored_copy,) = assert_success(server.reader.get(f"/v1/messages/{ids[2]}"))
    assert (stored_copy["headers"], stored_copy["body_base64"], stored_copy["class"]) == ({"n": 1}, "/w==", None)
    assert assert_success(server.operator.post("/v1/messages", json={"action": "delete", "ids": ids[:1]}))["count"] == 1
    assert assert_success(server.reader.get("/v1/queues?pattern=ORDERS"))[0]["depth"] == 2


def test_misspelled_or_empty_filter_deletes_nothing(server):
    server.node.client.put("SMALL", b"x")
    change = {"action": "delete", "queue": "SMALL"}
    assert parse_problem(server.operator.post("/v1/messages", json=change | {"id": "x"})) == (400, "bad_request")
    assert parse_problem(server.operator.post("/v1/messages?status=error", json=change)) == (400, "bad_request")
    server.operator.post("/v1/messages", json=change | {"ids": []})
    assert server.node.get_queue("SMALL").depth == 1


def test_add_and_remove_route(server):
    path = "/v1/routes/stock/erp/crm"
    assert assert_success(server.operator.put(path))[-1]["destination"] == "crm"
    assert "# Orders come from the site." in server.network.path.read_text()
    assert_success(server.erp.post("/v1/publish/stock"))
    assert server.node.get_queue("crm").depth == 1
    assert assert_success(server.operator.delete(path)) == assert_success(server.reader.get("/v1/routes"))
    assert parse_problem(server.operator.delete(path)) == (404, "not_found")
    assert parse_problem(server.operator.put("/v1/routes/stock/erp/nobody")) == (422, "bad_config")


def test_node_without_ha_has_no_instances_and_is_ready(server):
    assert assert_success(server.reader.get("/v1/status"))["highly_available"] is False
    assert parse_problem(server.reader.get("/v1/ha")) == (404, "not_found")
    assert assert_success(server.anonymous.get("/readyz"))["status"] == "ok"
