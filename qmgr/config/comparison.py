"""Names the differences between two network files. It never shows a value, since a setting may be a secret."""

import tomllib
from collections.abc import Iterator, Mapping
from typing import Any

from xxhash import xxh3_64_hexdigest

from qmgr.config.loading import BOM
from qmgr.config.names import normalize_nfc

#: By the name of each table, route and top-level key of a file: a hash of its values.
Fingerprints = dict[str, str]


def compute_fingerprints(text: str) -> Fingerprints:
    """Return the fingerprints of the valid network file `text`. Comments and the order of keys do not affect them."""
    fingerprints: Fingerprints = {}
    for key, value in tomllib.loads(normalize_nfc(text.removeprefix(BOM))).items():
        if key == "routes":
            fingerprints |= {"route {class} from {source} to {destination}".format_map(route): "" for route in value}
        else:
            fingerprints |= _iter_fingerprints(key, value)
    return fingerprints


def list_differences(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """Return a phrase such as "added classes.order" for each difference between two sets of fingerprints."""
    return [
        *(f"{'changed' if name in old else 'added'} {name}" for name in new if old.get(name) != new[name]),
        *(f"removed {name}" for name in old if name not in new),
    ]


def compare_files(old_text: str, new_text: str) -> list[str]:
    """Return the differences between two valid network files, as `list_differences` does."""
    if old_text == new_text:
        return []
    return list_differences(compute_fingerprints(old_text), compute_fingerprints(new_text))


def _iter_fingerprints(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if not isinstance(value, dict):
        yield name, xxh3_64_hexdigest(repr(value).encode())
        return
    settings = sorted((key, repr(item)) for key, item in value.items() if not isinstance(item, dict))
    # A node exists even if it has only subtables. A section such as [nodes] is only a container.
    is_section = "." not in name
    if settings or (not is_section and (not value or (name.startswith("nodes.") and name.count(".") == 1))):
        yield name, xxh3_64_hexdigest(repr(settings).encode())
    for key, item in value.items():
        if isinstance(item, dict):
            yield from _iter_fingerprints(f"{name}.{key}", item)
