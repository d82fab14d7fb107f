"""Handles the content that a client uploads before its put, so that a large put is never held in memory."""

from functools import partial
from typing import Final

from qmgr.api.messaging import Upload
from qmgr.broker import upload_tracker
from qmgr.broker.context import HandlerContext
from qmgr.broker.session import Call, Session
from qmgr.errors import BadRequest, NoSpace, QmgrError, TooLarge
from qmgr_channels.envelope import MAX_BODY, MAX_SEGMENT

#: Bytes charged for each chunk in addition to its data, so that tiny chunks cannot fill the store unaccounted.
CHUNK_OVERHEAD: Final = 256


def upload_chunk(context: HandlerContext, request: Upload, call: Call) -> None:
    """Append a chunk to the upload `request.id`. A chunk with `offset=0` restarts the upload.

    An error discards the upload, and is raised again for its later chunks and its put.
    """
    store, uploads = context.store, call.session.uploads
    with store.db.defer_sync():
        if request.offset == 0:
            uploads.discard_upload(store, request.id)
        else:
            uploads.raise_recorded_error(request.id)
        try:
            _append_chunk(context, call.session, request)
        except QmgrError as error:
            uploads.fail_upload(store, request.id, error.with_traceback(None))
            raise


def _append_chunk(context: HandlerContext, session: Session, request: Upload) -> None:
    size = len(request.data)
    upload = session.uploads.get(request.id)
    expected_offset = upload.size if upload else 0
    if request.offset != expected_offset or not size:
        raise BadRequest(
            f"Invalid upload chunk: offset={request.offset}, size={size}; "
            f"expected offset={expected_offset} and size > 0."
        )
    if request.offset + size > MAX_SEGMENT + MAX_BODY:
        raise TooLarge(
            f"The upload has reached {request.offset + size:,} bytes, and a "
            f"message may have at most {MAX_BODY:,}. Split the message."
        )
    client = session.process_name or session.principal
    charged_bytes = size + CHUNK_OVERHEAD
    context.uploads.require_capacity(client, charged_bytes)
    on_timeout = partial(_discard_stalled_uploads, context, session)
    session.uploads.append_chunk(
        context.store,
        request.id,
        request.data,
        charged_bytes=charged_bytes,
        create_accounting=partial(upload_tracker.PendingUpload, context.uploads, client, on_timeout),
    )


def _discard_stalled_uploads(context: HandlerContext, session: Session) -> None:
    error = NoSpace(
        f"{context.name} discarded the upload to free its space, because it stalled for "
        f"{upload_tracker.UPLOAD_TIMEOUT:g} s. Nothing was stored. Put the message again."
    )
    session.uploads.fail_all(context.store, error)
