"""Finds a text in message bodies, whatever their compression and their encoding.

Costs are in the units of `qmgr.selector.matching`.
"""

import codecs
import re
import sys
import unicodedata
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Final

from qmgr.errors import Corrupt
from qmgr_channels.envelope import MAX_BODY

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_ZSTD_MAGIC: Final = b"\x28\xb5\x2f\xfd"
#: The first bytes of gzip, of zlib at each level, and of Zstandard.
_COMPRESSION_MAGICS: Final = (b"\x1f\x8b\x08", b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda", _ZSTD_MAGIC)
_UTF16_ENCODINGS: Final = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
_ENCODED_PREFIXES: Final = (*_COMPRESSION_MAGICS, *_UTF16_ENCODINGS)
_NON_ASCII: Final = re.compile(r"[^\x00-\x7f]")
_UTF8_CONTINUATION_BYTES: Final = bytes(range(0x80, 0xC0))
_OUTPUT_CHUNK_SIZE: Final = 256 << 10
_CHUNK_COST: Final = 10
#: The bytes that one unit of cost compares with one pattern, and that it decompresses.
_COMPARED_BYTES_PER_UNIT: Final = 512
_DECOMPRESSED_BYTES_PER_UNIT: Final = 128


class TextFinder:
    """Finds one text, with its case, in UTF-8, JSON's `\\u` escapes, Windows-1251, and UTF-16 with a byte order mark.

    A body that begins like gzip, zlib or Zstandard data is decompressed first, up to `MAX_BODY` bytes.
    """

    def __init__(self, text: str) -> None:
        forms = dict.fromkeys([text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)])
        escaped_forms = [_escape_for_json(text, digits) for digits in ("04x", "04X")]
        self._patterns = [form.encode() for form in dict.fromkeys([*forms, *escaped_forms])]
        self._utf16_patterns = {
            bom: [form.encode(encoding) for form in forms] for bom, encoding in _UTF16_ENCODINGS.items()
        }
        try:
            self._legacy_patterns = [] if text.isascii() else [unicodedata.normalize("NFC", text).encode("cp1251")]
        except UnicodeError:
            self._legacy_patterns = []
        self._all_patterns = self._patterns + self._legacy_patterns
        self._overlap = max(len(pattern) for pattern in self._all_patterns + self._utf16_patterns[codecs.BOM_UTF16_LE])

    def estimate_cost(self, size_bytes: int) -> int:
        """Return the cost of comparing `size_bytes` of uncompressed bodies."""
        return 1 + size_bytes * len(self._all_patterns) // _COMPARED_BYTES_PER_UNIT

    def select_candidates(self, bodies: Sequence[bytes], indexes: Sequence[int]) -> list[int]:
        """Return those of `indexes` whose body may have the text. `search_body` decides for each."""
        candidates = {index for index in indexes if bodies[index].startswith(_ENCODED_PREFIXES)}
        for pattern in self._all_patterns:
            candidates.update([index for index in indexes if pattern in bodies[index]])
        return sorted(candidates)

    def search_body(self, read_chunks: Callable[[], Iterator[bytes]]) -> Generator[int, None, bool]:
        """Return whether a body has the text, and yield the cost of each step. `read_chunks` reads it from the start.

        Raises `Corrupt` if the text is not found, and part of a compressed body cannot be read.
        """
        if next(read_chunks(), b"").startswith(_COMPRESSION_MAGICS):
            try:
                return (yield from self._search_chunks(_decompress_chunks(read_chunks()), is_decompressed=True))
            except _NotCompressed:
                pass
        return (yield from self._search_chunks(read_chunks(), is_decompressed=False))

    def _search_chunks(self, chunks: Iterable[bytes], *, is_decompressed: bool) -> Generator[int, None, bool]:
        prefix = window = b""
        for chunk in chunks:
            prefix = (prefix + chunk[:2])[:2]
            window = window[-self._overlap :] + chunk
            for pattern in self._utf16_patterns.get(prefix, self._patterns):
                if pattern in window:
                    return True
            # Windows-1251 letters are also parts of UTF-8 sequences, so they count only in what is not UTF-8.
            if self._legacy_patterns and self._legacy_patterns[0] in window and not _is_utf8(window):
                return True
            decompression_cost = len(chunk) // _DECOMPRESSED_BYTES_PER_UNIT if is_decompressed else 0
            yield _CHUNK_COST + self.estimate_cost(len(window)) + decompression_cost
        return False


class _NotCompressed(Exception):
    """A body only begins like compressed data."""


def _escape_for_json(text: str, digit_format: str) -> str:
    def escape_character(match: re.Match[str]) -> str:
        units = match[0].encode("utf-16-be")
        return "".join(
            f"\\u{int.from_bytes(units[start : start + 2]):{digit_format}}" for start in range(0, len(units), 2)
        )

    return _NON_ASCII.sub(escape_character, text)


def _is_utf8(window: bytes) -> bool:
    """Return whether `window` is UTF-8, apart from a character that is cut at either end."""
    try:
        codecs.getincrementaldecoder("utf-8")().decode(window[:3].lstrip(_UTF8_CONTINUATION_BYTES) + window[3:])
    except UnicodeError:
        return False
    return True


def _decompress_chunks(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Yield the content of the concatenated streams in `chunks`, in parts of bounded size that may be empty."""
    data, total_size = next(chunks), 0
    is_zstd = data.startswith(_ZSTD_MAGIC)
    # The two bytes of a zlib header also occur in text.
    may_be_text = data.startswith(b"x")
    try:
        while data:
            decompressor = zstd.ZstdDecompressor() if is_zstd else zlib.decompressobj(zlib.MAX_WBITS | 32)
            while not decompressor.eof:
                output = decompressor.decompress(data, _OUTPUT_CHUNK_SIZE)
                total_size += len(output)
                if total_size > MAX_BODY:
                    raise Corrupt(f"Its decompressed size exceeds {MAX_BODY:,} bytes.")
                yield output
                data = b"" if isinstance(decompressor, zstd.ZstdDecompressor) else decompressor.unconsumed_tail
                if not (data or decompressor.eof or len(output) == _OUTPUT_CHUNK_SIZE):
                    data = next(chunks, b"")
                    if not data:
                        raise EOFError("it is truncated")
            may_be_text = False
            data = decompressor.unused_data or next(chunks, b"")
    except (zlib.error, zstd.ZstdError, EOFError) as error:
        if may_be_text and total_size < _OUTPUT_CHUNK_SIZE:
            raise _NotCompressed from None
        raise Corrupt(f"Its compressed data cannot be read: {error}.") from None
