"""Drains a system's inbox into a topic, so that a `read_committed` reader sees each message once.

For each batch: write the records, store the intent on the node, commit the transaction, and ack the messages. See
`qmgr.bridges.kafka.intents`. Any error other than a rejected record ends the process, so there is one recovery path.
"""

import secrets
import time
from contextlib import suppress
from typing import Final

from qmgr.api.messaging import Verdict
from qmgr.bridges.context import format_error
from qmgr.bridges.inbox import Inbox
from qmgr.bridges.kafka import headers
from qmgr.bridges.kafka.context import KafkaContext
from qmgr.bridges.kafka.intents import ClaimIntent, FilterWaitingIds, Intent, SaveIntent
from qmgr.bridges.kafka.topic import Interrupted
from qmgr.bridges.kafka.transactions import Record, RecordRejected, TransactionalWriter
from qmgr.bridges.publishing import publish_inputs
from qmgr.client.message import Message
from qmgr.client.sync import Client
from qmgr.errors import QmgrError
from qmgr.store.incidents import Incident

#: A process starts with small batches, so that it progresses on a link that is too slow for `transaction.timeout.ms`.
MIN_BATCH_SIZE: Final = 125
MAX_BATCH_SIZE: Final = 8000
#: Seconds between the checks for written messages that have left the inbox without an ack from this process.
CLEANUP_INTERVAL: Final = 2.0
_TOKEN_BITS: Final = 62


class Destination:
    """Writes the messages of one inbox to a topic."""

    def __init__(self, context: KafkaContext, client: Client) -> None:
        self._context = context
        self._client = client
        self._inbox = Inbox(client, context.assignment.system)
        self._writer = TransactionalWriter(context, self._inbox.renew_leases)
        self._owner = secrets.randbits(_TOKEN_BITS)
        self._stored_intent = Intent()
        self._committed_token: int | None = None
        #: The messages that are in the topic, and not known to have left the inbox.
        self._written_ids: set[str] = set()
        self._cleanup_at = 0.0

    def run(self) -> None:
        """Transfer messages until the bridge is stopped, then release the unsettled ones."""
        batch_size = MIN_BATCH_SIZE
        try:
            with suppress(Interrupted):
                self._recover_intent()
                while not self._context.stopping.is_set():
                    self._writer.poll_events()
                    messages = self._inbox.fetch_messages(batch_size, with_successors=True)
                    if messages:
                        self._transfer_messages(messages)
                        batch_size = min(max(batch_size, 2 * len(messages)), MAX_BATCH_SIZE)
                    else:
                        self._clear_intent()
                self._clear_intent()
        finally:
            self._inbox.release_messages()

    def _recover_intent(self) -> None:
        """Determine whether the last transaction of an earlier process has committed.

        The claim comes first: no other process can store an intent after it, and so none can commit a new transaction.
        """
        intent = self._stored_intent = self._client.call(ClaimIntent(self._writer.transactional_id, self._owner))
        self._committed_token = self._writer.start()
        self._written_ids = set(self._filter_waiting_ids(intent.written_ids))
        pending_ids, incident = self._filter_waiting_ids(intent.pending_ids), None
        if self._committed_token == intent.pending_token:
            self._written_ids.update(pending_ids)
        elif self._committed_token != intent.committed_token and pending_ids:
            detail = (
                f"Kafka no longer shows whether the destination {self._context.assignment.name} committed its last "
                f"transaction, since the group {self._writer.transactional_id} has expired or changed. It writes those "
                f"{len(pending_ids):,} messages again, from {pending_ids[0]} on, so the topic may have them twice."
            )
            incident = Incident("destination_replay", subject=self._context.assignment.name, detail=detail)
        self._save_intent(incident=incident)

    def _transfer_messages(self, messages: list[Message]) -> None:
        written_messages = [message for message in messages if message.id in self._written_ids]
        records = [
            (message, self._convert_message(message)) for message in messages if message.id not in self._written_ids
        ]
        if written_messages and self._inbox.settle_messages(written_messages, Verdict.ACK):
            self._written_ids.difference_update(message.id for message in written_messages)
        valid_records = [(message, record) for message, record in records if record]
        if valid_records:
            publish_inputs(valid_records, self._commit_valid_records, self._reject_record, (RecordRejected,))

    def _convert_message(self, message: Message) -> Record | None:
        try:
            translated_headers = self._context.translate_headers(message.headers)
            key = translated_headers.get(headers.KEY, message.key)
            property_headers = headers.build_property_headers(message.properties)
            pairs = headers.encode_headers({**translated_headers, **property_headers, headers.MESSAGE_ID: message.id})
            value = headers.get_record_value(translated_headers, message.body)
            return Record(value, None if key is None else headers.encode_value(key), pairs)
        except Exception as error:
            reason = f"its headers could not be translated ({format_error(error)})"
            self._inbox.settle_messages([message], Verdict.FAIL, reason)
            return None

    def _commit_valid_records(self, records: list[tuple[Message, Record]]) -> None:
        """Fail the records that Kafka identifies as invalid, and commit the rest. Raises `RecordRejected` otherwise."""
        while records := [(message, record) for message, record in records if self._inbox.is_unsettled(message)]:
            try:
                self._commit_records(records)
            except RecordRejected as rejection:
                for reason in set(rejection.reasons.values()):
                    messages = [records[index][0] for index, text in rejection.reasons.items() if text == reason]
                    self._inbox.settle_messages(messages, Verdict.FAIL, reason)
                # Each abort takes about half a second, and a batch may need many.
                self._inbox.renew_leases()
                if self._context.stopping.is_set():
                    raise Interrupted from None
                if not rejection.reasons:
                    raise

    def _commit_records(self, records: list[tuple[Message, Record]]) -> None:
        if self._committed_token is None:
            # Without an earlier token, an aborted transaction would look the same as one whose token has expired.
            initial_token = secrets.randbits(_TOKEN_BITS)
            self._writer.write_token(initial_token)
            self._committed_token = initial_token
        token, message_ids = secrets.randbits(_TOKEN_BITS), [message.id for message, _ in records]
        self._writer.write_records(
            [record for _, record in records], token, before_commit=lambda: self._save_intent(token, message_ids)
        )
        self._committed_token = token
        if not self._inbox.settle_messages((message for message, _ in records), Verdict.ACK):
            self._written_ids.update(message_ids)

    def _reject_record(self, record: tuple[Message, Record], error: QmgrError) -> None:
        self._inbox.settle_messages([record[0]], Verdict.FAIL, str(error))

    def _clear_intent(self) -> None:
        """Remove the settled messages from the intent, so that one that an operator resends is written again."""
        if self._written_ids and time.monotonic() >= self._cleanup_at:
            self._cleanup_at = time.monotonic() + CLEANUP_INTERVAL
            self._written_ids = set(self._filter_waiting_ids(list(self._written_ids)))
        if self._stored_intent.pending_ids or len(self._stored_intent.written_ids) != len(self._written_ids):
            self._save_intent()

    def _save_intent(
        self, token: int | None = None, message_ids: list[str] | None = None, incident: Incident | None = None
    ) -> None:
        self._stored_intent = Intent(self._committed_token, list(self._written_ids), token, message_ids or [])
        self._client.call(SaveIntent(self._writer.transactional_id, self._owner, self._stored_intent, incident))

    def _filter_waiting_ids(self, message_ids: list[str]) -> list[str]:
        return self._client.call(FilterWaitingIds(self._context.assignment.system, message_ids))
