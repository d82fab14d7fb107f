"""Prevents a restore from reinstating revoked tokens. Only the replaced store records which tokens are still valid."""

from contextlib import suppress
from pathlib import Path
from typing import Final

import msgspec

from qmgr.api.tokens import TokenInfo
from qmgr.errors import Corrupt, NotFound, StoreFailed
from qmgr.maintenance.verify import find_page_damage
from qmgr.store import snapshot
from qmgr.store.editor import open_editor
from qmgr.store.progress import Progress
from qmgr.store.records import DECODE_ERRORS
from qmgr.store.snapshot import Snapshot

#: Precedes a token's digest in the keys of the tree "notes".
_TOKEN_KEY_PREFIX: Final = b"tokens\0"


def preserve_tokens(node: str, data_directory: Path, staged_file: Path, progress: Progress) -> list[str]:
    """Replace the tokens in `staged_file` with those active in `data_directory`. Returns the names of those removed."""
    with snapshot.open_file_snapshot(staged_file) as backup:
        backup_tokens = _read_tokens(backup)
    active_tokens = _read_active_tokens(node, data_directory, progress)
    omitted_digests = backup_tokens.keys() - active_tokens.keys()
    with open_editor(staged_file) as editor:
        for digest in omitted_digests:
            editor.write("notes", _TOKEN_KEY_PREFIX + digest, None)
        for digest, token in active_tokens.items():
            editor.write("notes", _TOKEN_KEY_PREFIX + digest, msgspec.msgpack.encode(token))
    return sorted(backup_tokens[digest].name for digest in omitted_digests)


def _read_active_tokens(node: str, data_directory: Path, progress: Progress) -> dict[bytes, TokenInfo]:
    """Return the tokens of the current store, or none if it is missing, unreadable or another node's."""
    with suppress(NotFound, Corrupt, StoreFailed):
        if not find_page_damage(data_directory, progress):
            with snapshot.open_directory_snapshot(data_directory) as current_store:
                if current_store.meta.node == node:
                    return _read_tokens(current_store)
    return {}


def _read_tokens(store: Snapshot) -> dict[bytes, TokenInfo]:
    try:
        return {
            digest: msgspec.msgpack.decode(value, type=TokenInfo)
            for digest, value in store.iter_rows("notes", _TOKEN_KEY_PREFIX)
        }
    except DECODE_ERRORS:
        raise Corrupt("A token's record in the store is damaged. Use another backup.") from None
