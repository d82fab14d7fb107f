"""Matches the patterns of LIKE without backtracking.

The wildcard `%` divides a pattern into *parts* of fixed length. The first part must start the text, and the last must
end it. Each other part is searched for once, after the previous one, since its leftmost match leaves the most text.
"""

import re
from typing import Final

from qmgr.selector.syntax import create_error

#: In a part: the wildcard `_`.
_ANY_CHARACTER: Final = None


class _Part:
    """A sequence of literal characters and `_` wildcards."""

    def __init__(self, characters: list[str | None]) -> None:
        self.length = len(characters)
        self._literal = "".join(filter(None, characters))
        self._regex = None
        if len(self._literal) < self.length:
            self._regex = re.compile("".join(re.escape(item) if item else "." for item in characters), re.DOTALL)

    @property
    def has_wildcard(self) -> bool:
        return self._regex is not None

    def matches_at(self, text: str, offset: int) -> bool:
        return bool(self._regex.match(text, offset)) if self._regex else text.startswith(self._literal, offset)

    def find_offset(self, text: str, start: int, end: int) -> int:
        """Return the offset of the first match within `text[start:end]`, or -1."""
        if self._regex is None:
            return text.find(self._literal, start, end)
        match = self._regex.search(text, start, end)
        return match.start() if match else -1


class LikePattern:
    """A pattern in which `%` matches any text and `_` one character, unless the character `escape` precedes it."""

    def __init__(self, pattern: str, escape: str | None = None) -> None:
        """Raises `BadRequest` if `escape` is not one character, or if the pattern ends with it."""
        if escape is not None and len(escape) != 1:
            raise create_error(f"ESCAPE needs one character, and has {len(escape)}")
        parts = [_Part(characters) for characters in _split_pattern(pattern, escape)]
        self._prefix = parts[0]
        self._suffix = parts[-1] if len(parts) > 1 else None
        self._inner_parts = [part for part in parts[1:-1] if part.length]
        self._min_length = sum(part.length for part in parts)
        #: The maximum number of comparisons that a match makes for each character of the text.
        self.search_width = max((part.length if part.has_wildcard else 1 for part in self._inner_parts), default=0)

    def matches(self, text: str) -> bool:
        """Return whether the whole of `text` matches."""
        if len(text) < self._min_length or not self._prefix.matches_at(text, 0):
            return False
        if self._suffix is None:
            return len(text) == self._min_length
        start, end = self._prefix.length, len(text) - self._suffix.length
        for part in self._inner_parts:
            offset = part.find_offset(text, start, end)
            if offset < 0:
                return False
            start = offset + part.length
        return self._suffix.matches_at(text, end)


def _split_pattern(pattern: str, escape: str | None) -> list[list[str | None]]:
    parts: list[list[str | None]] = [[]]
    characters = iter(pattern)
    for character in characters:
        if character == escape:
            escaped_character = next(characters, None)
            if escaped_character is None:
                raise create_error(f"a LIKE pattern ends with its escape character {escape!r}")
            parts[-1].append(escaped_character)
        elif character == "%":
            parts.append([])
        else:
            parts[-1].append(_ANY_CHARACTER if character == "_" else character)
    return parts
