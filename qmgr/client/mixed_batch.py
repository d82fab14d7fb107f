"""Builds a batch whose messages may differ in target and expiry."""

from msgspec.structs import replace

from qmgr.api.fields import Fields
from qmgr.api.limits import MAX_BATCHED, MAX_INLINE
from qmgr.api.messaging import TargetPart
from qmgr.client.batch_builder import BatchBuilder
from qmgr.client.prepared import PreparedPut
from qmgr.client.targets import TargetTuple, validate_target
from qmgr_channels import bitmap
from qmgr_channels.envelope import MAX_BATCH_COUNT, MAX_PARTS


class MixedBatchBuilder(BatchBuilder):
    """A batch for up to `MAX_PARTS` targets, none of which is a request or a reply. A body must fit `MAX_BATCHED`."""

    __slots__ = ("indexes_by_target", "ttls")

    def __init__(self) -> None:
        super().__init__()
        #: The targets, whose expiry is None, and the indexes of their messages.
        self.indexes_by_target: dict[TargetTuple, list[int]] = {}
        self.ttls: list[int | None] | None = None

    def has_space_for(self, target_options: TargetTuple) -> bool:
        """Return whether a message for this target may be added."""
        targets = self.indexes_by_target
        return not self.is_full and (len(targets) < MAX_PARTS or target_options in targets)

    def add_targeted_message(self, target_options: TargetTuple, ttl: int | None, body: bytes, fields: Fields) -> int:
        """As `add_message`, for a valid target without expiry. The message expires after `ttl` ms, or never if None."""
        index = self.add_message(body, fields)
        self.indexes_by_target.setdefault(target_options, []).append(index)
        if ttl is not None:
            (self.ttls or self.create_ttl_column())[index] = ttl
        return index

    def create_ttl_column(self) -> list[int | None]:
        """Set `ttls` to a column in which no message expires, and return it."""
        self.ttls = [None] * MAX_BATCH_COUNT
        return self.ttls

    def seal_put(self, *, inline: int = MAX_INLINE + MAX_BATCHED) -> PreparedPut:
        """Encode the batch, which must not be empty. The put is mixed only if the targets or the expiries differ.

        `inline` is as for `PreparedPut`, but the content of a mixed put is never uploaded.
        """
        count = len(self.bodies)
        ttls = self.ttls and self.ttls[:count]
        parts = [(validate_target(options), indexes) for options, indexes in self.indexes_by_target.items() if indexes]
        if ttls and ttls[0] and ttls.count(ttls[0]) == count:
            parts = [(replace(target, expiry=ttls[0] / 1000), indexes) for target, indexes in parts]
            ttls = None
        if len(parts) == 1 and not ttls:
            return PreparedPut(parts[0][0], [self.seal_batch()], inline=inline)
        sealed_batch = self.seal_batch(ttls=ttls)
        # Only a 0.1.0 node needs the keys outside the segment.
        sealed_batch.batch.dedupe_keys = None
        put = PreparedPut(None, [sealed_batch])
        put.request.parts = [TargetPart(target, bitmap.pack(bitmap.from_indexes(indexes))) for target, indexes in parts]
        return put
