"""Mutations of well-formed msgpack, which reach validation that random bytes never reach."""

import copy
import math

import msgpack

#: Values at and beyond the parsers' limits, and names that the node recognizes.
ATOMS = [
    *(0, 1, 2, 3, 4, 9, 10, 15, 16, 1024, 1025, 896 << 10, 128 << 20, 1 << 32, 1 << 47, 1 << 62, (1 << 64) - 1, -1),
    *(0.0, 1e-9, 1e9, 3e9, 1e308, -1.0, math.inf, math.nan, None, True, False),
    *("", "A", "B", "H", "*", "[", "@", "\0", "\n", "SMALL", "DEAD", "atA", "atH", "atB@B", "QMGR.RECEIPTS", "QMGR.X"),
    *("é" * 256, "😀" * 256, "😀" * 400, "x" * 3000),
    *(b"", b"\0", b"\x01", b"\xff", bytes(8), bytes(16), b"\xff" * 16, b"\xff" * 128, bytes(9000) + b"\x01"),
    *([], [[]], [0, 0], {}, {"a": 1}, msgpack.ExtType(4, b"1e9999999"), msgpack.Timestamp(-(1 << 40))),
    msgpack.Timestamp(253402300799),
]
#: A change is a number: one of these, or else the index of an atom.
DELETE, REPEAT, NEXT, PREVIOUS, TRUNCATE = EDITS = range(len(ATOMS), len(ATOMS) + 5)
CHANGES = range(EDITS.stop)


def mutate(value, mutations):
    """Return a copy of the list `value` with `mutations` applied.

    Each mutation is the index of a nested element, modulo the element count, and a number from `CHANGES`.
    """
    value = copy.deepcopy(value)
    for element_index, change in mutations:
        elements = list(_iter_elements(value))
        if elements:
            _apply_change(*elements[element_index % len(elements)], change)
    return value


def list_type_preserving_changes(value, element_index):
    """Return the changes that preserve the type of the element at `element_index`, and so pass the decoder."""
    elements = list(_iter_elements(value))
    container, key = elements[element_index % len(elements)]
    same_type_atoms = [
        index for index, atom in enumerate(ATOMS) if container[key] is None or type(atom) is type(container[key])
    ]
    return [*same_type_atoms, *EDITS]


def _iter_elements(container):
    for key in container if isinstance(container, dict) else range(len(container)):
        yield container, key
        if isinstance(container[key], (list, dict)):
            yield from _iter_elements(container[key])


def _apply_change(container, key, change):
    old_value = container[key]
    if change < len(ATOMS):
        container[key] = copy.deepcopy(ATOMS[change])
    elif change == DELETE:
        del container[key]
    elif change == REPEAT and isinstance(container, list):
        container.insert(key, copy.deepcopy(old_value))
    elif change in (NEXT, PREVIOUS) and type(old_value) is int:
        container[key] = (old_value + (1 if change == NEXT else -1)) % (1 << 64)
    elif change == TRUNCATE and isinstance(old_value, (bytes, str, list)):
        container[key] = old_value[: len(old_value) // 2]
