"""HTTP responses, and errors as RFC 9457 problem documents."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import BinaryIO, Final

import msgspec

from qmgr.errors import DedupeConflict, QmgrError, Unauthorized

JSON_MEDIA_TYPE: Final = "application/json"
PROBLEM_MEDIA_TYPE: Final = "application/problem+json"
BINARY_MEDIA_TYPE: Final = "application/octet-stream"


@dataclass(slots=True)
class Response:
    """A response that is ready to be sent. The connection adds the standard headers."""

    #: A file is sent from its start, whatever its position is.
    body: bytes | BinaryIO = b""
    content_type: str = JSON_MEDIA_TYPE
    status: int = 200
    headers: Sequence[tuple[str, str]] = ()
    #: Called if the client cannot have received the whole response.
    on_send_failure: Callable[[], None] | None = None


class ProblemDocument(msgspec.Struct):
    """An error. Programs should test `code`, which is stable."""

    type: str
    title: str
    status: int
    detail: str
    code: str
    #: With `dedupe_conflict`: the id of the first message with that dedupe key.
    original_id: str | msgspec.UnsetType = msgspec.UNSET


def build_json_response(value: object) -> Response:
    """Return `value` as JSON, or status 204 if it is None."""
    return Response(status=204) if value is None else Response(msgspec.json.encode(value))


def build_problem_response(
    error: QmgrError, status: int | None = None, headers: Sequence[tuple[str, str]] = ()
) -> Response:
    """Return the problem document of `error`. `status` overrides `error.http_status` where HTTP has a closer code."""
    status = status or error.http_status
    document = ProblemDocument("about:blank", HTTPStatus(status).phrase, status, str(error), error.code)
    if isinstance(error, DedupeConflict) and error.original_id:
        document.original_id = error.original_id
    if isinstance(error, Unauthorized):
        headers = [("WWW-Authenticate", "Bearer")]
    return Response(msgspec.json.encode(document), PROBLEM_MEDIA_TYPE, status, headers)
