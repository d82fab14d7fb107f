"""The endpoint that returns a stored message's body as a file."""

import re
from functools import partial
from typing import BinaryIO, Final

import msgspec
import trio

from qmgr.api.limits import MAX_INLINE
from qmgr.api.message_body import BodyRange, ReadMessageBody
from qmgr.errors import QmgrError
from qmgr.protocols.http import limits
from qmgr.protocols.http.endpoint import Endpoint
from qmgr.protocols.http.request_context import RequestContext
from qmgr.protocols.http.response import BINARY_MEDIA_TYPE, Response
from qmgr_channels.envelope import Name, Natural

#: The first range is small, so that it crosses a slow link within a remote command's timeout.
_FIRST_RANGE_BYTES: Final = 16 << 10
#: The next range is twice as long if one took less than this many seconds, and otherwise half as long.
_TARGET_RANGE_SECONDS: Final = 2.0
#: A producer chooses the content type, so only formats that cannot contain a script get their own extension.
_EXTENSIONS: Final = {
    "application/gzip": "gz",
    "application/json": "json",
    "application/xml": "txt",
    "application/zip": "zip",
    "image/jpeg": "jpg",
    "image/png": "png",
    "text/plain": "txt",
    "text/xml": "txt",
}


class BodyParams(msgspec.Struct):
    id: Name
    offset: Natural = 0
    #: The most bytes to return. By default, the rest of the body.
    length: Natural | None = None


async def download_body(context: RequestContext, params: BodyParams) -> Response:
    """Return the body, or a range of it, as an attachment. The header `Qmgr-Size` has the whole body's size."""
    await context.scheduler.acquire_time_slice()
    is_single_range = params.length is not None and params.length <= limits.LARGE_BODY_THRESHOLD
    first_length = params.length if params.length is not None and is_single_range else _FIRST_RANGE_BYTES
    first_range = await context.call(ReadMessageBody(params.id, params.offset, first_length))
    end = first_range.size if params.length is None else min(first_range.size, params.offset + params.length)
    body: bytes | BinaryIO = first_range.data
    if params.offset + len(first_range.data) < end:
        body = await context.create_spool_file()
        body.write(first_range.data)
        await context.connection.run_while_connected(
            partial(_spool_ranges, context, params.id, params.offset + len(first_range.data), end, body)
        )
    headers = [
        ("Content-Disposition", f'attachment; filename="{_build_file_name(params.id, first_range)}"'),
        ("Qmgr-Size", str(first_range.size)),
    ]
    return Response(body, BINARY_MEDIA_TYPE, headers=headers)


async def _spool_ranges(context: RequestContext, message_id: str, offset: int, end: int, file: BinaryIO) -> None:
    length = _FIRST_RANGE_BYTES
    while offset < end:
        started_at = trio.current_time()
        data = (await context.call(ReadMessageBody(message_id, offset, min(length, end - offset)))).data
        if not data:
            raise QmgrError(f"The node returned no data at offset={offset:,} of {message_id}, before end={end:,}.")
        is_fast = trio.current_time() - started_at < _TARGET_RANGE_SECONDS
        length = min(length * 2, MAX_INLINE) if is_fast else max(length // 2, _FIRST_RANGE_BYTES)
        await trio.to_thread.run_sync(file.write, data)
        offset += len(data)


def _build_file_name(message_id: str, body_range: BodyRange) -> str:
    media_type = (body_range.content_type or "").partition(";")[0].strip().lower()
    is_encoded = (body_range.content_encoding or "").lower() not in ("", "identity", "utf-8", "utf8")
    extension = "bin" if is_encoded else _EXTENSIONS.get(media_type, "bin")
    return f"{re.sub('[^0-9A-Za-z-]', '_', message_id)}.{extension}"


ENDPOINTS: Final = [
    Endpoint(
        "GET",
        "/v1/messages/{id}/body",
        "Download a message's body",
        "read",
        download_body,
        BodyParams,
        reply=bytes,
        media_type=BINARY_MEDIA_TYPE,
        is_forwardable=True,
    )
]
