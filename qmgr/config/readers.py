"""Reads TOML tables against a schema of keys, so that every error can name its key."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Final, TypeVar

from qmgr.config import names, units
from qmgr.errors import BadRequest

T = TypeVar("T")
#: The path to a value. A number is a zero-based index in an array of tables.
Key = tuple[str | int, ...]
#: Turns a TOML value into a typed one, or raises BadRequest.
Reader = Callable[[Any], T]
Fields = Mapping[str, Reader[Any]]

_BARE_KEY: Final = re.compile(r"[A-Za-z0-9_-]+")


class InvalidKey(Exception):
    """The value at a key is invalid. `parse_network` adds the file name and raises it as a `ConfigError`."""

    def __init__(self, key: Key, message: str) -> None:
        super().__init__(f"{format_key(key)}: {message}" if key else message)


def format_key(key: Key) -> str:
    """Return `key` in TOML's notation, with the tables of an array counted from 1."""
    return "".join(f"[{part + 1}]" if isinstance(part, int) else "." + _quote_key_part(part) for part in key)[1:]


def _quote_key_part(part: str) -> str:
    if _BARE_KEY.fullmatch(part := part[:250]):
        return part
    return json.dumps(part, ensure_ascii=not part.isprintable())


def read_value(reader: Reader[T], value: object, key: Key) -> T:
    """Return `reader(value)`, and raise its `BadRequest` as an `InvalidKey` at `key`."""
    try:
        return reader(value)
    except BadRequest as error:
        raise InvalidKey(key, str(error)) from None


def read_table(value: object, key: Key, fields: Fields, required_keys: Collection[str] = ()) -> dict[str, Any]:
    """Return the table's values, each converted by its reader in `fields`. Raises `InvalidKey`."""
    values = {}
    for name, raw_value in read_value(read_any_table, value, key).items():
        if name not in fields:
            raise InvalidKey((*key, name), _describe_unknown_key(name, raw_value, key, fields))
        values[name] = read_value(fields[name], raw_value, (*key, name))
    for name in required_keys:
        if name not in values:
            raise InvalidKey(key, f"The key {name} is missing. Add it.")
    return values


def _describe_unknown_key(name: str, value: object, key: Key, fields: Fields) -> str:
    if key and name in ("insecure", "managed_by"):
        return "This key belongs at the top of the file, above the first [table]."
    hint = names.format_suggestion(name, fields)
    if len(key) > 1 and isinstance(value, dict) and not hint.startswith(" Did"):
        hint = f" If the name has dots, put it in quotes: [{format_key((*key[:-1], f'{key[-1]}.{name}'))}]."
    return f"Unknown key.{hint}"


def iter_named_tables(value: Mapping[str, object], key: Key, check: Reader[str]) -> Iterator[tuple[str, object, Key]]:
    """Yield the checked name, the value and the key of each table in a section such as [nodes]."""
    for name, raw_value in value.items():
        table_key = (*key, name)
        yield read_value(check, name, table_key), raw_value, table_key


def require_known(kind: str, name: str, known_names: Collection[str], key: Key, location: str = "") -> None:
    """Raise `InvalidKey` at `key` unless `name` is in `known_names`, the valid names of this `kind`."""
    if name not in known_names:
        raise InvalidKey(key, names.format_unknown_name(kind, name, known_names, location))


def _create_type_reader(kind: type[T], expected_description: str) -> Reader[T]:
    def read_value(value: object) -> T:
        if type(value) is not kind:
            raise BadRequest(f"Expected {expected_description}, not {value!r:.60}.")
        return value

    return read_value


read_any_table: Final[Reader[dict[str, Any]]] = _create_type_reader(dict, "a table")
read_array: Final[Reader[list[Any]]] = _create_type_reader(list, "a list in square brackets")
read_text: Final = _create_type_reader(str, "text in quotes")
read_boolean: Final = _create_type_reader(bool, "true or false, without quotes")


def create_integer_reader(minimum: int, maximum: int = 2**62) -> Reader[int]:
    """Return a reader of whole numbers from `minimum` to `maximum`."""

    def read_value(value: object) -> int:
        if type(value) is not int or not minimum <= value <= maximum:
            bounds = f"from {minimum} to {maximum}" if maximum < 2**62 else f"of {minimum} or more"
            raise BadRequest(f"Expected a whole number {bounds}, without quotes, not {value!r:.60}.")
        return value

    return read_value


def create_choice_reader(*choices: str) -> Reader[str]:
    """Return a reader of one of the strings `choices`."""

    def read_value(value: object) -> str:
        if not isinstance(value, str) or value not in choices:
            raise BadRequest(f"Expected one of {', '.join(map(json.dumps, choices))}, not {value!r:.60}.")
        return value

    return read_value


def create_list_reader(item_reader: Reader[T]) -> Reader[tuple[T, ...]]:
    """Return a reader of an array, which drops repeated items."""
    return lambda value: tuple(dict.fromkeys(map(item_reader, read_array(value))))


def create_optional_reader(reader: Reader[T]) -> Reader[T | None]:
    """Return a reader that also accepts "none". TOML has no null, so that is how a table removes a default."""
    return lambda value: None if value == "none" else reader(value)


def read_name(value: object) -> str:
    """Read a name."""
    return names.check_name(read_text(value))


def read_address(value: object) -> str:
    """Read "host:port"."""
    raw_text = read_text(value).strip()
    units.split_address(raw_text)
    return raw_text


def read_duration(value: object) -> float:
    """Read a duration of at least 1 ms, in seconds."""
    seconds = units.parse_duration(str(value))
    if seconds < 0.001:
        raise BadRequest(f"The duration must be 1ms or more, not {value!r:.60}.")
    return seconds


def create_size_reader(minimum: int, maximum: int = 2**62) -> Reader[int]:
    """Return a reader of sizes from `minimum` to `maximum` bytes."""

    def read_value(value: object) -> int:
        size_bytes = units.parse_size(str(value))
        if not minimum <= size_bytes <= maximum:
            side, bound = ("least", minimum) if size_bytes < minimum else ("most", maximum)
            raise BadRequest(f"This size must be at {side} {units.format_size(bound)}, not {value!r:.60}.")
        return size_bytes

    return read_value


def read_rate(value: object) -> int:
    """Read a rate, in bytes a second."""
    return units.parse_rate(str(value))


def read_path(value: object) -> str:
    """Read the path of a directory."""
    raw_text = read_text(value)
    if not raw_text.strip() or not raw_text.isprintable():
        raise BadRequest(f"{raw_text!r:.80} is not a path. Specify a directory, absolute or relative to this file.")
    if raw_text.startswith("~"):
        raise BadRequest("~ would name another directory for each user. Write the path in full.")
    return raw_text
