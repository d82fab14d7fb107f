"""The daemon's service that stores the last commit of each file source."""

from xxhash import xxh3_128_hexdigest

from qmgr.api.messaging import Put, Settle
from qmgr.bridges.files.commits import CommitFiles, ListSentFiles, SentFiles
from qmgr.broker.context import HandlerContext, HandlerTable
from qmgr.broker.session import Call
from qmgr.errors import NoSpace, TooLarge, Unreachable
from qmgr.handlers import settlement
from qmgr.handlers.targets import resolve_target
from qmgr.server.service import Service
from qmgr.store.key_value import KeyValueTable


class FileCommitService(Service):
    """Handles the requests of the sources' processes."""

    def get_handlers(self) -> HandlerTable:
        return {CommitFiles: _commit_files, ListSentFiles: _list_sent_files}


def _commit_files(context: HandlerContext, request: CommitFiles, call: Call) -> None:
    try:
        _require_destination(context, request.put, call)
        settlement.settle_messages(context, Settle([], [request.put]), call)
    except NoSpace:
        size = sum(size for size, _ in request.files.versions.values())
        max_bytes = context.queues.config.max_bytes
        # Such a file may never fit, and would block all later ones.
        if max_bytes and size > max_bytes // 2:
            raise TooLarge(f"its size {size:,} exceeds half of max_bytes={max_bytes:,}, and did not fit") from None
        raise
    finally:
        call.session.uploads.discard_for_put(context.store, request.put)
    # The names of a bridge and its system may together be longer than a key.
    _open_table(context).put(xxh3_128_hexdigest(request.bridge.encode()), request.files)


def _require_destination(context: HandlerContext, put: Put, call: Call) -> None:
    """The node would accept messages that have no destination, and the source would then delete their files."""
    if put.target and not resolve_target(context, put.target, call.session).destinations:
        raise Unreachable(
            f"no route takes the class {put.target.message_class} from {put.target.source} to another system, so its "
            "files wait. Add one with: qmgr route add"
        )


def _list_sent_files(context: HandlerContext, request: ListSentFiles, call: Call) -> list[SentFiles]:
    return list(_open_table(context).read_all().values())


def _open_table(context: HandlerContext) -> KeyValueTable[SentFiles]:
    return KeyValueTable(context.store.db, "file sources", SentFiles)
