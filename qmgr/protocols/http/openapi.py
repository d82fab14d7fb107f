"""Generates the OpenAPI document from the endpoints and their types."""

import re
from collections.abc import Callable, Sequence
from typing import Any, Final

import msgspec

from qmgr.errors import get_error_classes
from qmgr.protocols.http.endpoint import Endpoint, Forwarder
from qmgr.protocols.http.response import BINARY_MEDIA_TYPE, JSON_MEDIA_TYPE, PROBLEM_MEDIA_TYPE, ProblemDocument
from qmgr.server.authorization import ALLOWED_SCOPES
from qmgr.version import VERSION

JsonObject = dict[str, Any]
_BINARY_SCHEMA: Final = {"type": "string", "format": "binary"}


def build_document(endpoints: Sequence[Endpoint], forwarders: Sequence[Forwarder]) -> JsonObject:
    """Return the OpenAPI 3.1 document of the documented `endpoints`."""
    endpoints = [endpoint for endpoint in endpoints if endpoint.is_documented]
    value_types = [
        ProblemDocument,
        *(value_type for endpoint in endpoints for value_type in (endpoint.body, endpoint.reply)),
    ]
    value_types += [field.type for endpoint in endpoints for field in msgspec.structs.fields(endpoint.params)]
    schemas, components = msgspec.json.schema_components(value_types, ref_template="#/components/schemas/{name}")
    components["ProblemDocument"]["properties"]["code"]["examples"] = sorted(get_error_classes())

    def get_schema(value_type: Any) -> JsonObject:
        return schemas[value_types.index(value_type)]

    paths: dict[str, JsonObject] = {}
    for endpoint in endpoints:
        paths.setdefault(endpoint.path, {})[endpoint.method.lower()] = _build_operation(
            endpoint, forwarders, get_schema
        )
    return {
        "openapi": "3.1.0",
        "info": {"title": "qmgr", "version": VERSION, "description": "Times are in seconds."},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def _build_operation(
    endpoint: Endpoint, forwarders: Sequence[Forwarder], get_schema: Callable[[Any], JsonObject]
) -> JsonObject:
    def build_content(value_type: Any, media_type: str) -> JsonObject:
        return {"content": {media_type: {"schema": _BINARY_SCHEMA if value_type is bytes else get_schema(value_type)}}}

    responses = {"default": {"description": "An error."} | build_content(ProblemDocument, PROBLEM_MEDIA_TYPE)}
    if endpoint.reply not in (None, type(None)):
        responses["200"] = {"description": "Success."} | build_content(endpoint.reply, endpoint.media_type)
    if "200" not in responses or endpoint.media_type == BINARY_MEDIA_TYPE:
        responses["204"] = {"description": "Success, with no content."}
    operation: JsonObject = {
        "operationId": "_".join([endpoint.method.lower(), *re.findall(r"\w+", endpoint.path.removeprefix("/v1"))]),
        "summary": endpoint.summary,
        "parameters": _build_parameters(endpoint, forwarders, get_schema),
        "responses": responses,
    }
    if endpoint.access:
        operation["security"] = [{"token": []}]
        operation["description"] = f"Scopes: {', '.join(sorted(ALLOWED_SCOPES[endpoint.access]))}."
    if endpoint.body is not None:
        is_raw = endpoint.body is bytes
        operation["requestBody"] = {"required": not is_raw} | build_content(
            endpoint.body, BINARY_MEDIA_TYPE if is_raw else JSON_MEDIA_TYPE
        )
    return operation


def _build_parameters(
    endpoint: Endpoint, forwarders: Sequence[Forwarder], get_schema: Callable[[Any], JsonObject]
) -> list[JsonObject]:
    parameters: list[JsonObject] = []
    for field in msgspec.structs.fields(endpoint.params):
        name = field.encode_name
        field_schema = get_schema(field.type)
        # In a URL, null is written by omitting the parameter.
        field_schema = next(
            option for option in field_schema.get("anyOf", [field_schema]) if option != {"type": "null"}
        )
        if isinstance(field.default, (str, int, float)):
            field_schema = field_schema | {"default": field.default}
        if f"{{{name}}}" in endpoint.path:
            parameters.append({"name": name, "in": "path", "required": True, "schema": field_schema | {"minLength": 1}})
        else:
            parameters.append({"name": name, "in": "query", "required": field.required, "schema": field_schema})
    string_parameters = [(name, "header", description) for name, description in endpoint.headers.items()]
    string_parameters += [
        (forwarder.name, "query", forwarder.description) for forwarder in forwarders if endpoint.is_forwardable
    ]
    return parameters + [
        {"name": name, "in": location, "description": description, "schema": {"type": "string"}}
        for name, location, description in string_parameters
    ]
