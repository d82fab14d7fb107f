"""The layout of the serial numbers in qmgr's certificates and revocation lists.

A certificate's serial contains its *enrolment time*: when `tls issue` or `join` gave the node's machine a certificate.
A renewal inherits that time. A revocation is a *cutoff*, which revokes each certificate of one node whose enrolment
time is not later. It therefore covers renewals that the revoking machine has no record of, and those made afterwards.
Both times are in Unix microseconds.

An issuer's serial contains its *epoch* instead: when an issuer of the network was last replaced as stolen, or 0. Any
other new issuer inherits the epoch. The managing node's cutoffs are valid until the epoch changes.
"""

import hashlib
import secrets
import time
from typing import Final

_TIME_BITS: Final = 64
_TIME_MASK: Final = (1 << _TIME_BITS) - 1
_RANDOM_BITS: Final = 64
#: With a marker bit and a time, it fits the 20 bytes that RFC 5280 allows a serial.
_NAME_HASH_BYTES: Final = 11
_NAME_MARKER: Final = 1 << 8 * _NAME_HASH_BYTES


def read_time_after(earlier_time: int = 0) -> int:
    """Return the current time in Unix microseconds, or `earlier_time` + 1 if the clock is not past that."""
    return max(time.time_ns() // 1000, earlier_time + 1)


def create_serial(enrolled_at: int) -> int:
    """Return a random serial that contains the enrolment time `enrolled_at`."""
    return (1 << _TIME_BITS | enrolled_at) << _RANDOM_BITS | secrets.randbits(_RANDOM_BITS)


def get_enrolment_time(serial: int, issued_at: float) -> int:
    """Return the enrolment time in `serial`. A serial of release 0.1.0 has none, so it is `issued_at` (seconds)."""
    if serial >> _RANDOM_BITS + _TIME_BITS == 1:
        return serial >> _RANDOM_BITS & _TIME_MASK
    return int(issued_at * 1e6)


def get_issuer_epoch(serial: int) -> int:
    """Return the epoch in an issuer's `serial`, or 0 if it has none."""
    return get_enrolment_time(serial, 0)


def hash_node_name(node: str) -> int:
    """Return the value that identifies `node` in a cutoff entry."""
    return _NAME_MARKER | int.from_bytes(hashlib.sha256(node.encode()).digest()[:_NAME_HASH_BYTES])


def encode_cutoff(node: str, cutoff: int) -> int:
    """Return the serial of a revocation list's entry that revokes the certificates of `node` up to `cutoff`."""
    return hash_node_name(node) << _TIME_BITS | cutoff


def decode_cutoff(serial: int) -> tuple[int, int] | None:
    """Return the name's hash and the cutoff that `encode_cutoff` put in `serial`, or None for any other serial."""
    name_hash = serial >> _TIME_BITS
    return (name_hash, serial & _TIME_MASK) if name_hash >> 8 * _NAME_HASH_BYTES == 1 else None
