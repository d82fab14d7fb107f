"""Generates the page of the Python API from the signatures and docstrings that `qmgr` exports."""

import ast
import inspect
import re
from collections.abc import Iterator
from textwrap import dedent
from typing import Any, Final

import qmgr
from qmgr.client.targets import Options
from scripts.reference.markdown import format_prose, format_table

#: These members are public only so that other packages of qmgr can call them.
_INTERNAL_MEMBERS: Final = {
    "add_message",
    "attach",
    "decode_deliveries",
    "is_async",
    "prepare_request",
    "send",
    "send_commit",
    "settle",
}
#: Applications receive these from a call, and never construct them.
_RETURNED_CLASSES: Final = (qmgr.Client, qmgr.Pending, qmgr.Transaction, qmgr.Message)


def iter_paragraphs() -> Iterator[str]:
    """Yield the page's paragraphs as Markdown."""
    yield "# The Python API"
    yield (
        "What `import qmgr` gives, besides the [errors](errors.md). [The client](../how-to/client.md) and "
        "[handlers](../how-to/handlers.md) explain how to use it. `AsyncClient` and `AsyncPending` have the calls "
        "of `Client` and `Pending`, awaited. `AsyncTransaction` is a `Transaction` whose `commit` is awaited."
    )
    options = ", ".join(f"`{name}`" for name in Options.__annotations__)
    yield f"A `Body` is bytes, and a `Duration` is seconds or a `timedelta`. `**options` are {options}."
    exported_objects = [getattr(qmgr, name) for name in qmgr.__all__]
    for function in filter(inspect.isfunction, exported_objects):
        yield from (
            f"## {function.__name__}",
            _format_signature(function.__name__, function),
            format_prose(function.__doc__),
        )
    classes = [item for item in exported_objects if inspect.isclass(item) and not issubclass(item, qmgr.QmgrError)]
    for item in dict.fromkeys([*_RETURNED_CLASSES, *classes]):
        if item not in (qmgr.AsyncClient, qmgr.AsyncPending, qmgr.AsyncTransaction):
            yield from filter(None, _iter_class_paragraphs(item))


def _iter_class_paragraphs(cls: type[Any]) -> Iterator[str]:
    yield f"## {cls.__name__}"
    if issubclass(cls, tuple):
        yield f"`{cls.__name__}({', '.join(inspect.signature(cls).parameters)})`"
    elif cls is qmgr.Properties:
        yield f"`{cls.__name__}(*, {', '.join(inspect.signature(cls).parameters)})`"
    elif cls not in _RETURNED_CLASSES:
        yield _format_signature(cls.__name__, cls.__init__).replace(" -> None", "")
    yield format_prose(cls.__doc__)
    rows = [["`body`", ""]] if cls is qmgr.Message else []
    for name, member in inspect.getmembers(cls):
        if name.startswith("_") or name in _INTERNAL_MEMBERS:
            continue
        if isinstance(member, property):
            rows.append([f"`{name}: {_format_return_type(member.fget)}`", format_prose(member.__doc__)])
        elif inspect.isfunction(member):
            rows.append([_format_signature(name, member), format_prose(member.__doc__)])
    if rows:
        yield format_table(["Member", "Notes"], rows)


def _format_signature(name: str, function: Any) -> str:
    """Return the signature, with its annotations as written and its defaults evaluated."""
    arguments = _parse_definition(function).args
    types = {item.arg: item.annotation for item in [*arguments.args, *arguments.kwonlyargs]}
    parts: list[str] = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            parts.append(f"**{parameter.name}")
        elif annotation := types[parameter.name]:
            if parameter.kind is parameter.KEYWORD_ONLY and "*" not in parts:
                parts.append("*")
            default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
            parts.append(f"{parameter.name}: {_format_annotation(annotation)}{default}")
    return f"`{name}({', '.join(parts)}) -> {_format_return_type(function)}`"


def _format_return_type(function: Any) -> str:
    annotation = _parse_definition(function).returns
    assert annotation
    # The two clients share their `_nowait` calls, in a class that is generic in what those return.
    return re.sub(r"^P$", qmgr.Pending.__name__, _format_annotation(annotation))


def _format_annotation(annotation: ast.expr) -> str:
    return str(annotation.value) if isinstance(annotation, ast.Constant) else ast.unparse(annotation)


def _parse_definition(function: Any) -> ast.FunctionDef | ast.AsyncFunctionDef:
    definition = ast.parse(dedent(inspect.getsource(function))).body[0]
    assert isinstance(definition, ast.FunctionDef | ast.AsyncFunctionDef)
    return definition
