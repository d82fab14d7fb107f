"""Parses a command's text into its verb, object and parameters."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Final

from qmgr.config import names
from qmgr.errors import BadRequest
from qmgr.mqsc import keywords
from qmgr.mqsc.script import CommandText

MAX_COMMAND_LENGTH: Final = 32768

_TOKEN: Final = re.compile(
    r"""[\s,]*+(?:'(?P<quoted>(?:[^']|'')*+)'|(?P<word>[^\s,()';"‘’“”«»]+)|(?P<end>;[\s;]*(?:\*.*)?\Z|\Z)|(?P<mark>.))"""
)
_UNEXPECTED_CHARACTER_ERRORS: Final = {
    "'": "A quote is not closed.",
    ";": "Unexpected text follows the semicolon. Start each command on a new line.",
    "(": "Unexpected opening bracket. A value that has brackets must be quoted: CONNAME('host(1414)').",
    ")": "Unexpected closing bracket.",
}


@dataclass(frozen=True)
class Statement:
    """Words are in upper case and not abbreviated. A parameter that has no brackets has no values."""

    line: int
    verb: str
    kind: str
    name: str
    parameters: Mapping[str, tuple[str, ...]]

    def get_value(self, parameter: str) -> str:
        """Return the parameter's values as one string, which is empty if it is absent or blank."""
        return ",".join(self.parameters.get(parameter, ())).strip()


def parse_statement(source: CommandText, node: str) -> Statement:
    """Parse one command. `node` is substituted for +QMNAME+. Raises `BadRequest`."""
    if source.is_incomplete:
        raise BadRequest("The script ends after a + or -, in the middle of this command. It may be truncated.")
    if len(source.text) > MAX_COMMAND_LENGTH:
        raise BadRequest(f"The command is longer than {MAX_COMMAND_LENGTH:,} characters.")
    words = _iter_keywords(source.text, node)
    verb_word, verb_values = next(words, ("", ()))
    verb = keywords.VERB_SYNONYMS.get(verb_word, verb_word)
    if verb not in keywords.VERBS or verb_values:
        hint = (
            " Does the line above lack its +?"
            if verb_values
            else names.format_suggestion(verb_word, sorted(keywords.VERBS))
        )
        raise BadRequest(f"{names.format_name(verb_word)} is not a command.{hint}")
    kind_word, name = next(words, ("", ()))
    kind = _require_known_kind(keywords.KIND_SYNONYMS.get(kind_word, kind_word), keywords.KINDS, verb)
    if len(name) > 1:
        raise BadRequest(f"{kind} takes one name. A name that has spaces or commas must be quoted.")
    parameters: dict[str, tuple[str, ...]] = {}
    for word, values in words:
        word = keywords.PARAMETER_SYNONYMS.get(word, word)
        if word in parameters or f"NO{word}" in parameters or word.removeprefix("NO") in parameters:
            raise BadRequest(f"{names.format_name(word)} is given twice. Remove one.")
        parameters[word] = values
    return Statement(source.line, verb, kind, "".join(name).rstrip(), parameters)


def _require_known_kind(word: str, known_kinds: Collection[str], verb: str) -> str:
    if not word:
        raise BadRequest(f"{verb} needs an object, such as QLOCAL(name) or CHANNEL(name).")
    if word not in known_kinds:
        raise BadRequest(names.format_unknown_name("kind of object", word, sorted(known_kinds)))
    return word


def _iter_keywords(text: str, node: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield each keyword, with the values in the brackets after it."""
    keyword: str | None = None
    values: list[str] | None = None
    for token in _TOKEN.finditer(text):
        if token["end"] is not None:
            break
        if (character := token["mark"]) == "(" and keyword and values is None:
            values = []
        elif character == ")" and keyword and values is not None:
            yield keyword, tuple(values) or ("",)
            keyword, values = None, None
        elif character:
            raise BadRequest(
                _UNEXPECTED_CHARACTER_ERRORS.get(character, f"MQSC quotes with the plain ' only, not with {character}.")
            )
        elif values is not None:
            value = token["word"].upper() if token["word"] else token["quoted"].replace("''", "'")
            values.append(value.replace("+QMNAME+", node))
        elif token["word"]:
            if keyword:
                yield keyword, ()
            keyword = token["word"].upper()
        else:
            raise BadRequest("A quoted value must be in brackets after its keyword, as in DESCR('text').")
    if values is not None:
        raise BadRequest("A bracket is not closed. To continue on the next line, end this one with +.")
    if keyword:
        yield keyword, ()
