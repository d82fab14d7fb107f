"""Encodes and decodes composite types, which are described lists of fields, from their declarations.

A subclass of `Composite` declares its fields in wire order. Each is annotated with a `FieldType`, and is mandatory if
it has no default. `performatives.py` has the declarations.
"""

from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, ClassVar, Final, NamedTuple, get_type_hints

import msgspec

from qmgr.codecs.amqp10_types import decode_value, encode_value, skip_value
from qmgr.codecs.values import Array, DecodeError, Described, Symbol, UByte, UInt, ULong, UShort

#: For the encoding of one composite value, which is decoded in one step.
MAX_COMPOSITE_SIZE: Final = 32 << 10


class Composite(msgspec.Struct):
    """A composite value. Its descriptor is `code`, or the symbol "amqp:NAME:list"."""

    code: ClassVar[int]
    type_name: ClassVar[str]

    def encode(self) -> bytes:
        """Return the encoding of this value."""
        return encode_value(_convert_to_described(self))


class FieldType(NamedTuple):
    """Converts a field's value from and to a value of the type codec. `parse` returns None for another type."""

    description: str
    parse: Callable[[Any], object]
    convert: Callable[[Any], object]


class _Field(NamedTuple):
    name: str
    field_type: FieldType
    is_mandatory: bool
    default: object


def decode_composite(data: bytes, offset: int, field_type: FieldType) -> tuple[Any, int]:
    """Return the value of `field_type` at `offset` of `data`, and the offset after it. Raises `DecodeError`."""
    size = skip_value(data, offset) - offset
    if size > MAX_COMPOSITE_SIZE:
        raise DecodeError(f"A composite value has size={size:,}, which exceeds {MAX_COMPOSITE_SIZE:,} bytes.")
    value, end = decode_value(data, offset)
    composite = field_type.parse(value)
    if composite is None:
        raise DecodeError(f"Expected {field_type.description}, but received {_describe_value(value)}.")
    return composite, end


def create_choice_type(*classes: type[Composite]) -> FieldType:
    """Return the type of a field that holds an instance of one of `classes`."""
    classes_by_descriptor: dict[int | str, type[Composite]] = {}
    for composite_class in classes:
        classes_by_descriptor[composite_class.code] = composite_class
        classes_by_descriptor[f"amqp:{composite_class.type_name}:list"] = composite_class

    def parse_choice(value: object) -> Composite | None:
        if isinstance(value, Described) and isinstance(value.value, list) and value.descriptor in classes_by_descriptor:
            return _parse_fields(classes_by_descriptor[value.descriptor], value.value)
        return None

    description = " or ".join(composite_class.type_name for composite_class in classes)
    return FieldType(description, parse_choice, _convert_to_described)


def _parse_fields(composite_class: type[Composite], values: list[object]) -> Composite:
    arguments = {}
    for index, field in enumerate(_list_fields(composite_class)):
        value = values[index] if index < len(values) else None
        if value is None and not field.is_mandatory:
            continue
        arguments[field.name] = None if value is None else field.field_type.parse(value)
        if arguments[field.name] is None:
            raise DecodeError(
                f"Invalid {composite_class.type_name}: the field {field.name.replace('_', '-')} must be "
                f"{field.field_type.description}, but is {_describe_value(value)}."
            )
    return composite_class(**arguments)


def _convert_to_described(composite: Composite) -> Described:
    values = []
    for field in _list_fields(type(composite)):
        value = getattr(composite, field.name)
        values.append(None if value is None or value == field.default else field.field_type.convert(value))
    while values and values[-1] is None:
        values.pop()
    return Described(composite.code, values)


@cache
def _list_fields(composite_class: type[Composite]) -> list[_Field]:
    annotations = get_type_hints(composite_class, include_extras=True)
    return [
        _Field(field.name, annotations[field.name].__metadata__[0], field.required, field.default)
        for field in msgspec.structs.fields(composite_class)
    ]


def _describe_value(value: object) -> str:
    if isinstance(value, Described):
        return f"a value with the descriptor {value.descriptor!r:.64}"
    return "null" if value is None else f"a value of the type {type(value).__name__.lower()}"


def _create_unsigned_type(wire_type: type[int], bit_count: int) -> FieldType:
    def parse_unsigned(value: object) -> int | None:
        is_valid = isinstance(value, int) and not isinstance(value, bool) and 0 <= value < 1 << bit_count
        return int(value) if isinstance(value, int) and is_valid else None

    return FieldType(f"a {wire_type.__name__.lower()}", parse_unsigned, wire_type)


def _create_plain_type(description: str, python_type: type, convert: Callable[[Any], object]) -> FieldType:
    return FieldType(description, lambda value: python_type(value) if isinstance(value, python_type) else None, convert)


def _parse_symbols(value: object) -> tuple[str, ...] | None:
    items = value if isinstance(value, list) else [value]
    return tuple(map(str, items)) if all(isinstance(item, str) for item in items) else None


def _convert_symbol_map(mapping: dict[object, object]) -> dict[object, object]:
    return {Symbol(key) if isinstance(key, str) else key: value for key, value in mapping.items()}


UBYTE: Final = _create_unsigned_type(UByte, 8)
USHORT: Final = _create_unsigned_type(UShort, 16)
UINT: Final = _create_unsigned_type(UInt, 32)
ULONG: Final = _create_unsigned_type(ULong, 64)
BOOLEAN: Final = _create_plain_type("a boolean", bool, bool)
BINARY: Final = _create_plain_type("a binary", bytes, bytes)
STRING: Final = _create_plain_type("a string", str, str)
SYMBOL: Final = _create_plain_type("a symbol", str, Symbol)

Flag = Annotated[bool, BOOLEAN]
Number = Annotated[int, UINT]
OptionalNumber = Annotated[int | None, UINT]
OptionalString = Annotated[str | None, STRING]
#: A field that is declared "multiple": one symbol, or an array of them.
Symbols = Annotated[tuple[str, ...], FieldType("symbols", _parse_symbols, lambda items: Array(map(Symbol, items)))]
SymbolMap = Annotated[dict[Any, Any] | None, _create_plain_type("a map", dict, _convert_symbol_map)]
AnyValue = Annotated[Any, FieldType("any value", lambda value: value, lambda value: value)]
