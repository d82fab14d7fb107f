"""Keeps the certificate revocation lists that a node has loaded in its store, so that no revocation is ever undone.

The store and the TLS directory each repair the other after one of them is replaced with an older copy. The lists are
kept with their signatures, so that a push can distribute them again.
"""

from collections.abc import Iterator
from pathlib import Path

from qmgr.api.reports import Problem
from qmgr.broker.context import StatusSource
from qmgr.broker.log import Log
from qmgr.errors import ConfigError
from qmgr.store.database import Database
from qmgr.store.key_value import KeyValueTable
from qmgr.tls import files
from qmgr.tls.credentials import Credentials


class CrlHistory(StatusSource):
    """The revocation lists that a node has loaded, without those whose entries are all in others."""

    def __init__(self, db: Database, log: Log) -> None:
        self._table = KeyValueTable(db, "revocation lists", bytes)
        self._log = log
        self._problem: Problem | None = None

    def synchronize(self, credentials: Credentials | None, tls_dir: Path) -> None:
        """Store the lists of `credentials`, and add the stored ones to `credentials` and to the file in `tls_dir`.

        `credentials` is None with `insecure = true`. If the file cannot be updated, `get_problems` reports that.
        """
        self._problem = None
        stored_data = self._table.get("") or b""
        if credentials is None or not (stored_data or credentials.revocations):
            return
        # Importing cryptography is slow, so only a node that has a revocation list does it.
        from qmgr.tls import revocation

        file_crls = credentials.revocations.crls if credentials.revocations else []
        stored_crls = revocation.parse_crls(stored_data)
        foreign_crls = revocation.find_foreign_crls(stored_crls, tls_dir)
        applicable_crls = [crl for crl in stored_crls if crl not in foreign_crls]
        enforced_crls = revocation.remove_redundant_crls([*file_crls, *applicable_crls])
        credentials.revocations = revocation.RevocationIndex(enforced_crls)
        # They are kept in case a restore of the TLS directory reinstates the old CA.
        inactive_crls = [crl for crl in revocation.remove_redundant_crls(foreign_crls) if crl not in enforced_crls]
        data = revocation.encode_crls([*enforced_crls, *inactive_crls])
        if data != stored_data:
            self._table.put("", data)

        missing_count = revocation.count_lost_revocations(enforced_crls, file_crls)
        if not missing_count:
            return
        path = tls_dir / files.REVOCATIONS
        try:
            revocation.restore_crls(tls_dir, enforced_crls)
        except ConfigError as error:
            self._log.log_rate_limited(
                "revocations not restored", "", path=str(path), count=missing_count, reason=str(error)
            )
            self._problem = Problem(
                "revocation list",
                f"{path} lacks {missing_count:,} of the revocations that this node has loaded before and still "
                f"enforces. {error} Correct that or install the latest list, then run: qmgr reload",
            )
        else:
            self._log.log_rate_limited("revocations restored", "", path=str(path), count=missing_count)

    def get_problems(self) -> Iterator[Problem]:
        if self._problem:
            yield self._problem
