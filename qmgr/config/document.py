"""A TOML text that can be edited while its other content and formatting stay unchanged.

The text is split at its table headers, and tomlkit sees one table at a time. Given a whole file, tomlkit counts the
comment above a header as part of the table before it, and deletes or displaces it with that table.
"""

import re
import tomllib
from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import Any, Final, NamedTuple, Self

import tomlkit
from tomlkit.items import InlineTable

from qmgr.config.readers import format_key

TablePath = tuple[str, ...]
_HEADER: Final = re.compile(r"^[ \t]*\[.*\n", re.MULTILINE)


@dataclass(frozen=True)
class _Section:
    path: TablePath
    header: str
    body: str
    #: The blank lines and comments between the last value and the next header.
    trailing_text: str = ""

    @cached_property
    def values(self) -> dict[str, Any]:
        return tomllib.loads(self.body)

    def may_define(self, path: TablePath) -> bool:
        """Return whether this section's own lines may define a value at `path`."""
        depth = len(self.path)
        return len(path) > depth and path[:depth] == self.path and path[depth] in self.values


class _SectionId(NamedTuple):
    path: TablePath
    #: Distinguishes the tables of an array, which share their path.
    serial: int = 0


_ROOT_SECTION: Final = _SectionId(())
_SERIALS: Final = count(1)


class Document:
    """An editable TOML text, which must be valid and have LF line endings.

    A path is a tuple of keys: ("nodes", "HQ").
    """

    def __init__(self, text: str) -> None:
        self._sections: dict[_SectionId, _Section] = {}
        section_ids: dict[TablePath, list[_SectionId]] = {}
        for section in _split_sections(text if text.endswith("\n") else text + "\n"):
            section_id = self._register_section(section)
            for path in _list_path_prefixes(section.path):
                section_ids.setdefault(path, []).append(section_id)
        #: The sections at and below each path, in the order of the text. Copies share the tuples.
        self._section_ids = {path: tuple(ids) for path, ids in section_ids.items()}

    @property
    def text(self) -> str:
        sections = (self._sections[section_id] for section_id in self._section_ids[()])
        return "".join(section.header + section.body + section.trailing_text for section in sections)

    def copy(self) -> Self:
        """Return a document that can be edited independently of this one."""
        duplicate = copy(self)
        duplicate.replace_content(self)
        return duplicate

    def replace_content(self, other: Self) -> None:
        """Replace this document's content by that of `other`."""
        self._sections, self._section_ids = other._sections.copy(), other._section_ids.copy()

    def get_table(self, path: TablePath) -> dict[str, Any] | None:
        """Return a table's values as written, or None. Sub-tables with their own headers are omitted."""
        for _, section in self._find_defining_sections(path):
            if (nested_value := _get_nested_value(section.values, path[len(section.path) :])) is not None:
                return dict(nested_value)
        return {} if self._section_ids.get(path) else None

    def get_tables(self, path: TablePath) -> dict[str, dict[str, Any]]:
        """Return the tables within a table of tables, each as `get_table` returns it."""
        matches, depth = self.get_table(path) or {}, len(path)
        for section_id in self._section_ids.get(path, ()):
            if len(section_id.path) == depth + 1:
                matches[section_id.path[depth]] = dict(self._sections[section_id].values)
            elif len(section_id.path) > depth:
                matches.setdefault(section_id.path[depth], {})
        return matches

    def update_table(self, path: TablePath, values: Mapping[str, object]) -> None:
        """Set keys of a table, creating it if necessary. A value of None removes its key."""
        for section_id, section in self._find_defining_sections(path):
            body = tomlkit.parse(section.body)
            if _update_nested_table(body, path[len(section.path) :], values):
                self._replace_body(section_id, body)
                # A table that only dotted keys define disappears with its last key, and then needs a header.
                if self.get_table(path) is not None:
                    return
                break
        self._insert_section(_Section(path, f"[{format_key(path)}]\n", _format_values(values)))

    def delete_table(self, path: TablePath) -> None:
        """Remove a table and its sub-tables. Comments between tables are kept."""
        for section_id in reversed(self._section_ids.get(path, ())):
            self._delete_section(section_id)
        for section_id, section in self._find_defining_sections(path):
            if _get_nested_value(section.values, inner_path := path[len(section.path) :]) is not None:
                body = tomlkit.parse(section.body)
                del _get_nested_value(body, inner_path[:-1])[inner_path[-1]]
                self._replace_body(section_id, body)

    def append_table(self, array: str, values: Mapping[str, object]) -> None:
        """Add a table to the top-level array of tables `array`."""
        if array in self._sections[_ROOT_SECTION].values:
            body = tomlkit.parse(self._sections[_ROOT_SECTION].body)
            _get_nested_value(body, (array,)).append(_create_inline_table(values))
            self._replace_body(_ROOT_SECTION, body)
        else:
            self._insert_section(_Section((array,), f"[[{format_key((array,))}]]\n", _format_values(values)))

    def remove_table(self, array: str, index: int) -> None:
        """Remove the table at `index` from the top-level array of tables `array`."""
        if array in self._sections[_ROOT_SECTION].values:
            body = tomlkit.parse(self._sections[_ROOT_SECTION].body)
            del _get_nested_value(body, (array,))[index]
            self._replace_body(_ROOT_SECTION, body)
        else:
            self._delete_section(
                [section_id for section_id in self._section_ids[array,] if section_id.path == (array,)][index]
            )

    def _find_defining_sections(self, path: TablePath) -> list[tuple[_SectionId, _Section]]:
        """Return the sections whose own lines may define a value at `path`, the most specific first."""
        ids = (_SectionId(prefix) for prefix in reversed(_list_path_prefixes(path)))
        matches = ((section_id, self._sections[section_id]) for section_id in ids if section_id in self._sections)
        return [
            (section_id, section)
            for section_id, section in matches
            if section_id.path == path or section.may_define(path)
        ]

    def _register_section(self, section: _Section) -> _SectionId:
        """Store `section` under an unused id, and return that id."""
        section_id = _SectionId(section.path)
        if section_id in self._sections:
            section_id = _SectionId(section.path, next(_SERIALS))
        self._sections[section_id] = section
        return section_id

    def _replace_body(self, section_id: _SectionId, body: tomlkit.TOMLDocument) -> None:
        self._sections[section_id] = replace(self._sections[section_id], body=body.as_string())

    def _insert_section(self, new_section: _Section) -> None:
        """Insert a section after the last one that shares the longest path prefix with it."""
        sibling_id = next(
            ids[-1] for path in reversed(_list_path_prefixes(new_section.path)) if (ids := self._section_ids.get(path))
        )
        previous_section, is_last = self._sections[sibling_id], sibling_id == self._section_ids[()][-1]
        # Comments directly below a table belong to it, unless they are also directly above the next header.
        own_comments, blank_line, remaining_text = ("\n" + previous_section.trailing_text).partition("\n\n")
        if not blank_line and not is_last:
            own_comments, remaining_text = "", previous_section.trailing_text
        kept_text = (own_comments + "\n")[1:] if blank_line else own_comments[1:]
        self._sections[sibling_id] = replace(previous_section, trailing_text=kept_text + "\n")
        section_id = self._register_section(
            replace(new_section, trailing_text="\n" + remaining_text if remaining_text or not is_last else "")
        )
        for path in _list_path_prefixes(new_section.path):
            ids = self._section_ids.get(path, ())
            index = ids.index(sibling_id) + 1 if ids and ids[-1] != sibling_id else len(ids)
            self._section_ids[path] = (*ids[:index], section_id, *ids[index:])

    def _delete_section(self, section_id: _SectionId) -> None:
        order = self._section_ids[()]
        previous_id = order[order.index(section_id) - 1]
        removed_section, previous_section = self._sections.pop(section_id), self._sections[previous_id]
        preceding_text = previous_section.trailing_text
        if removed_section.trailing_text.startswith("\n") or section_id == order[-1]:
            preceding_text = preceding_text.rstrip() + "\n" if preceding_text.strip() else ""
        self._sections[previous_id] = replace(
            previous_section, trailing_text=preceding_text + removed_section.trailing_text
        )
        for path in _list_path_prefixes(section_id.path):
            index = (ids := self._section_ids[path]).index(section_id)
            self._section_ids[path] = ids[:index] + ids[index + 1 :]


def _list_path_prefixes(path: TablePath) -> list[TablePath]:
    return [path[:length] for length in range(len(path) + 1)]


def _split_sections(text: str) -> Iterator[_Section]:
    path: TablePath = ()
    header, start = "", 0
    for match in _HEADER.finditer(text):
        # A line inside a multi-line string or array can look like a header.
        if _is_valid_toml(text[start : match.start()]):
            yield _create_section(path, header, text[start : match.start()])
            header, start = match[0], match.end()
            path, nested_value = (), tomllib.loads(header)
            while nested_value and isinstance(nested_value, dict):
                key, nested_value = nested_value.popitem()
                path += (key,)
    yield _create_section(path, header, text[start:])


def _create_section(path: TablePath, header: str, text: str) -> _Section:
    lines = [line + "\n" for line in text.split("\n")[:-1]]
    end = len(lines)
    while end and lines[end - 1].lstrip()[:1] in ("", "#") and _is_valid_toml("".join(lines[: end - 1])):
        end -= 1
    return _Section(path, header, "".join(lines[:end]), "".join(lines[end:]))


def _is_valid_toml(text: str) -> bool:
    try:
        tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        return False
    return True


def _get_nested_value(table: Any, path: TablePath) -> Any:
    for key in path:
        table = table.get(key) if isinstance(table, Mapping) else None
    return table


def _update_nested_table(root: Any, path: TablePath, values: Mapping[str, object]) -> bool:
    """Return False if the table is missing and can have its own header, which one in an inline table cannot."""
    table, is_inline = root, False
    for key in path:
        if key not in table:
            if not is_inline:
                return False
            table[key] = tomlkit.inline_table()
        table = table[key]
        is_inline = is_inline or isinstance(table, InlineTable)
    for key, value in values.items():
        if value is not None and table.get(key) != value:
            table[key] = _to_inline_value(value)
    for key in [key for key, value in values.items() if value is None and key in table]:
        # tomlkit's view of a table with dotted keys is invalid after a deletion.
        del _get_nested_value(root, path)[key]
    return True


def _create_inline_table(values: Mapping[str, object]) -> InlineTable:
    table = tomlkit.inline_table()
    table.update(values)
    return table


def _to_inline_value(value: object) -> object:
    """tomlkit would give a dict a header of its own, which is relative to the file and not to the section."""
    return _create_inline_table(value) if isinstance(value, dict) else value


def _format_values(values: Mapping[str, object]) -> str:
    return tomlkit.dumps({key: _to_inline_value(value) for key, value in values.items() if value is not None})
