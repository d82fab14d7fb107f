"""A Bloom filter of 64-bit hashes, which lets most lookups of an unknown hash skip the disk."""

from array import array
from collections.abc import Iterable
from functools import cache
from typing import Final

from xxhash import xxh3_64_digest

#: The highest bits of a hash select its shard, so a shard covers a contiguous range of each sorted run.
SHARD_COUNT: Final = 1024
SHARD_SHIFT: Final = 54
#: 64 MiB in all, which gives about 2% of false positives with 50 million hashes.
MAX_WORDS_PER_SHARD: Final = 8191
HASHES_PER_WORD: Final = 4
_MASK_COUNT: Final = 4093


@cache
def _build_masks() -> list[int]:
    digests = (xxh3_64_digest(index.to_bytes(2)) for index in range(_MASK_COUNT))
    return [1 << digest[0] % 64 | 1 << digest[1] % 64 | 1 << digest[2] % 64 | 1 << digest[3] % 64 for digest in digests]


def compute_word_count(capacity: int) -> int:
    """Return the number of words in each shard of a filter for `capacity` hashes, up to `MAX_WORDS_PER_SHARD`."""
    # The word and the mask are remainders of the hash. Odd, coprime divisors make them independent and use every bit.
    word_count = min(capacity // (HASHES_PER_WORD * SHARD_COUNT) | 1, MAX_WORDS_PER_SHARD)
    return word_count + 2 if word_count == _MASK_COUNT else word_count


class HashFilter:
    """A blocked Bloom filter. All bits of one hash are in one 64-bit word, so a test is one memory access.

    Each shard can be replaced on its own. In a *saturated* shard, every hash is possible.
    """

    def __init__(self, *, is_empty: bool = False) -> None:
        """All shards start as one shared word, which is saturated unless `is_empty`."""
        self._saturated_shard = array("Q", [(1 << 64) - 1])
        self._shards = [array("Q", [0]) if is_empty else self._saturated_shard] * SHARD_COUNT

    def reset_shard(self, index: int, word_count: int) -> None:
        """Replace the shard `index` with an empty one. `word_count` is a result of `compute_word_count`."""
        self._shards[index] = array("Q", [0]) * word_count

    def saturate_shard(self, index: int) -> None:
        """Make every hash of the shard `index` possible."""
        self._shards[index] = self._saturated_shard

    def encode_shard(self, index: int) -> bytes:
        """Return the words of the shard `index`, in the machine's byte order like the rest of an LMDB file."""
        return self._shards[index].tobytes()

    def load_shard(self, index: int, data: bytes) -> None:
        """Replace the shard `index` with `data`, a result of `encode_shard`."""
        # A slice has no spare capacity, unlike an array that is initialized from bytes.
        self._shards[index] = array("Q", data)[:]

    def add_hashes(self, hashes: Iterable[int]) -> None:
        """Add `hashes` to the filter."""
        shards, masks = self._shards, _build_masks()
        for value in hashes:
            words = shards[value >> SHARD_SHIFT]
            words[value % len(words)] |= masks[value % _MASK_COUNT]

    def select_possible(self, hashes: Iterable[int]) -> list[int]:
        """Return those of `hashes` that may have been added. No hash that was added is omitted."""
        shards, masks, possible_hashes = self._shards, _build_masks(), []
        for value in hashes:
            words, mask = shards[value >> SHARD_SHIFT], masks[value % _MASK_COUNT]
            if words[value % len(words)] & mask == mask:
                possible_hashes.append(value)
        return possible_hashes
