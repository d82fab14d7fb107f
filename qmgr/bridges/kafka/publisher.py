"""Publishes Kafka records as a system. Their offsets are stored in the same commit as the messages."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Final, NamedTuple

from confluent_kafka import Message
from xxhash import xxh3_64_hexdigest, xxh3_128_hexdigest

from qmgr.api.address import DEAD
from qmgr.api.fields import Fields
from qmgr.api.limits import MAX_LABEL
from qmgr.bridges.context import RETRY_DELAY, format_error
from qmgr.bridges.kafka import headers
from qmgr.bridges.kafka.context import KafkaContext
from qmgr.bridges.kafka.offsets import CommitRecords, Position, SourceState
from qmgr.bridges.kafka.topic import Interrupted
from qmgr.bridges.publishing import CAPACITY_ERRORS, INPUT_ERRORS, publish_inputs
from qmgr.bridges.report import BridgeReport
from qmgr.client.batch_merge import merge_puts
from qmgr.client.prepared import Outgoing, PreparedPut, PreparedRequest, prepare_messages
from qmgr.client.sync import Client
from qmgr.client.targets import TargetOptions
from qmgr.config.names import normalize_nfc
from qmgr.errors import BadRequest, DedupeConflict, QmgrError, TooLarge, UnknownSystem
from qmgr.store.incidents import Incident

#: The maximum size of the records in one commit. It keeps a request well under its limit.
MAX_BATCH_BYTES: Final = 2 << 20
#: Puts with fewer records than this on average cost more to store than to merge into mixed batches.
_MIN_RECORDS_PER_PUT: Final = 4
#: Errors that are caused by a single record.
_RECORD_ERRORS: Final = (*INPUT_ERRORS, UnknownSystem)


class _Record(NamedTuple):
    recipients: tuple[str, ...]
    message: Outgoing
    kafka_message: Message
    #: Why the record cannot be published, or None.
    error_text: str | None = None


class Publisher:
    """Stores one reader's records on the node.

    Its methods raise `Interrupted` if the bridge is stopped first, or the stored positions are not as expected.
    """

    def __init__(
        self, context: KafkaContext, client: Client, state: SourceState, positions: dict[int, Position]
    ) -> None:
        """`positions` has the stored position of each partition, and is updated after each commit."""
        self._context = context
        self._client = client
        self._source = context.source
        self._group_id = context.group_id
        self._topic_id = state.topic_id
        self._replay_end_offsets = state.replay_end_offsets
        self._positions = positions
        self._scope = xxh3_64_hexdigest((self._group_id + state.key_suffix).encode())

    def publish_records(self, messages: list[Message], end_positions: dict[int, Position]) -> None:
        """Store `messages` in order, and advance to `end_positions`, which may be past the last of them."""
        if any(self._is_replaying(partition) for partition in self._positions):
            replayed_messages: list[Message] = []
            new_messages: list[Message] = []
            for message in messages:
                (replayed_messages if self._is_replayed(message) else new_messages).append(message)
            # A commit marks all of its messages or none. Within a partition, the replayed records come first.
            self._publish_batches(replayed_messages, {})
            messages = new_messages
        self._publish_batches(messages, end_positions)

    def reset_position(self, partition: int, offset: int, gaps: list[Incident]) -> None:
        """Move `partition` to `offset`, with no leader epoch, and store `gaps` in the same commit."""
        self._commit_puts([], {partition: Position(offset)}, gaps)

    def _is_replaying(self, partition: int) -> bool:
        return self._positions[partition].offset < self._replay_end_offsets.get(partition, 0)

    def _is_replayed(self, message: Message) -> bool:
        return (message.offset() or 0) < self._replay_end_offsets.get(message.partition() or 0, 0)

    def _publish_batches(self, messages: list[Message], end_positions: dict[int, Position]) -> None:
        records: list[_Record] = []
        size = 0
        for message in messages:
            if size >= MAX_BATCH_BYTES:
                self._store_records(records, {})
                records, size = [], 0
            record = self._convert_message(message)
            records.append(record)
            size += len(record.message.body) + 300
        if records or end_positions:
            self._store_records(records, end_positions)

    def _convert_message(self, message: Message) -> _Record:
        partition, offset, timestamp = message.partition(), message.offset(), message.timestamp()[1]
        # The key lets another node drop what this one reads again after a restore. The timestamp distinguishes the
        # records that reuse offsets after a truncation.
        fields: Fields = {"dedupe_key": f"{self._scope}:{partition}:{offset}:{timestamp}"}
        key: str | bytes | None = message.key()
        if isinstance(key, bytes):
            raw_key = key
            with suppress(UnicodeError):
                key = raw_key.decode()
            if raw_key:
                fields["key"] = (
                    key if isinstance(key, str) and len(raw_key) <= MAX_LABEL else xxh3_128_hexdigest(raw_key)
                )
        record_headers: dict[str, Any] = {
            "Kafka.Topic": self._source.topic,
            headers.KEY: key,
            "Kafka.Offset": offset,
            "Kafka.Partition": partition,
            "Kafka.Timestamp": timestamp,
        }
        value = message.value()
        if value is None:
            record_headers[headers.TOMBSTONE] = True
        outgoing_message = Outgoing(value or b"", fields)
        try:
            pairs = message.headers()
            if pairs:
                decoded_headers = headers.decode_headers(pairs.items() if isinstance(pairs, dict) else pairs)
                record_headers = decoded_headers | record_headers
            fields["headers"] = translated_headers = self._context.translate_headers(record_headers)
            recipient = translated_headers.get(headers.RECIPIENT) or ()
            recipient_names = [recipient] if isinstance(recipient, str) else recipient
            recipients = tuple(normalize_nfc(name.strip()) for name in recipient_names) if recipient_names else ()
            return _Record(recipients, outgoing_message, message)
        except Exception as error:
            fields["headers"] = record_headers
            return _Record(
                (), outgoing_message, message, f"its headers could not be translated ({format_error(error)})"
            )

    def _store_records(self, records: list[_Record], end_positions: dict[int, Position]) -> None:
        """Commit `records` in order, each with the position after it, and the last also with `end_positions`."""

        def get_positions(part: list[_Record]) -> dict[int, Position]:
            is_last = not part or part[-1] is records[-1]
            return _get_end_positions(part) | (end_positions if is_last else {})

        publish_inputs(
            records,
            lambda part: self._commit_records(part, get_positions(part)),
            lambda record, error: self._store_rejected_record(record, error, get_positions([record])),
            _RECORD_ERRORS,
        )

    def _commit_records(self, records: list[_Record], positions: dict[int, Position]) -> None:
        for record in records:
            if record.error_text:
                raise BadRequest(record.error_text)
        puts = [self._prepare_put(*group) for group in self._group_by_recipients(records)]
        if len(puts) > 1 and len(records) < _MIN_RECORDS_PER_PUT * len(puts):
            puts = merge_puts(puts, may_mix=True)
        self._commit_puts(puts, positions, is_replayed=bool(records) and self._is_replayed(records[0].kafka_message))

    def _store_rejected_record(self, record: _Record, error: QmgrError, positions: dict[int, Position]) -> None:
        """Store `record` under another dedupe key if `error` is a `DedupeConflict`, and otherwise in `DEAD`."""
        body, fields = record.message
        # A conflict means that another record had this offset and timestamp, so this one is no duplicate.
        fallback_keys = [f"{fields['dedupe_key']}:{xxh3_64_hexdigest(body)}", None]
        error_text = None
        while True:
            if isinstance(error, DedupeConflict):
                fields["dedupe_key"] = fallback_keys.pop(0)
            elif self._context.stopping.is_set():
                # The cause may be that the source's system was removed from the config, and not the record.
                raise Interrupted
            elif error_text is None:
                error_text = str(error)
            else:
                raise error
            try:
                if error_text is None:
                    self._commit_records([record], positions)
                else:
                    put = self._prepare_dead_letter(record.message, error_text)
                    self._commit_puts([put], positions, is_replayed=self._is_replayed(record.kafka_message))
                return
            except _RECORD_ERRORS as next_error:
                error = next_error

    def _group_by_recipients(self, records: list[_Record]) -> Iterator[tuple[tuple[str, ...], list[Outgoing]]]:
        """Group `records` by recipients, preserving the order within every inbox.

        Records for two different single systems never share an inbox, so only those may be reordered.
        """
        groups: dict[tuple[str, ...], list[Outgoing]] = {}
        systems, may_overlap = self._context.assignment.systems, False
        for recipients, message, _, _ in records:
            if recipients not in groups:
                is_single_system = len(recipients) == 1 and recipients[0] in systems
                if may_overlap or not is_single_system:
                    yield from groups.items()
                    groups = {}
                groups[recipients], may_overlap = [], not is_single_system
            groups[recipients].append(message)
        yield from groups.items()

    def _prepare_put(self, recipients: tuple[str, ...], messages: list[Outgoing]) -> PreparedPut:
        target = TargetOptions(
            None, self._source.message_class, self._context.assignment.system, recipients, None, None
        )
        return prepare_messages(target, messages, {}, self._context.assignment.max_message_size)

    def _prepare_dead_letter(self, message: Outgoing, error_text: str) -> PreparedPut:
        """Prepare a put to `DEAD` with the error, omitting a body or headers that the node would reject.

        Kafka still has the complete record.
        """
        body, fields = message
        target, limit = TargetOptions(DEAD, None, None, (), None, None), self._context.assignment.max_message_size
        all_headers = {**(fields.get("headers") or {}), "Kafka.Error": error_text}
        body = body if len(body) <= limit else b""
        try:
            return prepare_messages(target, [body], {"dedupe_key": fields["dedupe_key"], "headers": all_headers}, limit)
        except (BadRequest, TooLarge):
            minimal_headers = {
                name: all_headers.get(name)
                for name in ("Kafka.Topic", "Kafka.Partition", "Kafka.Offset", "Kafka.Error")
            }
            return prepare_messages(
                target, [body], {"dedupe_key": fields["dedupe_key"], "headers": minimal_headers}, limit
            )

    def _commit_puts(
        self,
        puts: list[PreparedPut],
        positions: dict[int, Position],
        gaps: Sequence[Incident] = (),
        *,
        is_replayed: bool = False,
    ) -> None:
        request = CommitRecords(
            group_id=self._group_id,
            topic_id=self._topic_id,
            expected={partition: self._positions[partition] for partition in positions},
            positions=positions,
            puts=[put.request for put in puts],
            gaps=list(gaps),
            is_replayed=is_replayed,
        )
        while True:
            try:
                is_stored = self._context.send_exchange(PreparedRequest(request, puts))
                break
            except CAPACITY_ERRORS as error:
                # Other readers continue, so this is one thread's problem. `pause_source` would report the bridge's.
                self._context.set_thread_problem(BridgeReport("paused", str(error)))
                if self._context.stopping.wait(RETRY_DELAY):
                    raise Interrupted from None
        if not is_stored:
            raise Interrupted
        self._positions.update(positions)
        self._context.set_thread_problem(None)


def _get_end_positions(records: list[_Record]) -> dict[int, Position]:
    """By partition, the position after the last of `records`."""
    last_messages = {record.kafka_message.partition() or 0: record.kafka_message for record in records}
    return {
        partition: Position((message.offset() or 0) + 1, message.leader_epoch())
        for partition, message in last_messages.items()
    }
