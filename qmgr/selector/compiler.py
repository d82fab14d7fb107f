"""Checks the types in a selector's tree, and compiles it to nested functions."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Final, NamedTuple, TypeAlias

from qmgr.api.limits import MAX_LIKE_SEARCH_WIDTH, MAX_SELECTOR_DEPTH, MAX_SELECTOR_LENGTH
from qmgr.selector import syntax
from qmgr.selector.like import LikePattern
from qmgr.selector.syntax import MAX_LONG, MIN_LONG, create_error
from qmgr.selector.values import (
    COMPARISON_OPERATORS,
    EQUALITY_OPERATORS,
    VALUE_TYPES,
    Value,
    ValueType,
    calculate_value,
    compare_values,
    convert_value,
)

if TYPE_CHECKING:
    from lark import ParseTree, Token

Variables: TypeAlias = Mapping[str, object]
_Evaluator: TypeAlias = Callable[[Variables], Value]

_MAX_CACHED_SELECTORS: Final = 256


@dataclass(frozen=True, slots=True)
class Selector:
    """A compiled selector. Create it with `compile_selector`."""

    text: str
    #: The names of the variables that it reads.
    identifiers: frozenset[str]
    #: The cost of an evaluation: the number of operators and operands, and the comparisons that the LIKE patterns
    #: make at most for each character of a value.
    node_count: int
    search_width: int
    #: Returns the selector's value for the variables. A message matches only if that is `True`.
    evaluate: _Evaluator

    def matches(self, variables: Variables) -> bool:
        """Return whether the selector is true, and not false or unknown. A missing variable is NULL."""
        return self.evaluate(variables) is True


def compile_selector(text: str) -> Selector:
    """Return the selector `text`, from a cache if it was used recently. A blank one matches every message, as in JMS.

    Raises `BadRequest` if it is malformed, mixes types, or exceeds a limit.
    """
    if len(text) > MAX_SELECTOR_LENGTH:
        raise create_error(f"it has {len(text):,} characters, and the limit is {MAX_SELECTOR_LENGTH:,}")
    return _compile_text(text)


@lru_cache(maxsize=_MAX_CACHED_SELECTORS)
def _compile_text(text: str) -> Selector:
    compiler = _Compiler()
    evaluate = compiler.compile_operand(syntax.parse_selector(text.rstrip() or "TRUE"), ValueType.BOOLEAN, "a selector")
    if compiler.search_width > MAX_LIKE_SEARCH_WIDTH:
        raise create_error(
            f"its LIKE patterns need {compiler.search_width:,} comparisons for each character, and the limit is "
            f"{MAX_LIKE_SEARCH_WIDTH}. Use fewer patterns, or shorten the parts between two % that contain _"
        )
    return Selector(text, frozenset(compiler.identifiers), compiler.node_count, compiler.search_width, evaluate)


class _Expression(NamedTuple):
    evaluate: _Evaluator
    #: None for an identifier, whose type each message determines.
    value_type: ValueType | None
    #: The value of a literal, and otherwise None.
    constant: Value = None
    #: The name of the variable, if the expression is an identifier.
    identifier: str | None = None


class _Compiler:
    """Compiles one tree. The method `_compile_RULE` receives the children of a node of that rule."""

    def __init__(self) -> None:
        self.identifiers: set[str] = set()
        self.node_count = 0
        self.search_width = 0
        self._depth = 0

    def compile_operand(self, tree: ParseTree, expected_type: ValueType, operator: str) -> _Evaluator:
        """Compile `tree`, and raise `BadRequest` if it cannot have the type that `operator` needs."""
        return self._compile_typed_tree(tree, expected_type, operator).evaluate

    def _compile_typed_tree(self, tree: ParseTree, expected_type: ValueType, operator: str) -> _Expression:
        expression = self._compile_tree(tree)
        if expression.value_type not in (None, expected_type):
            raise create_error(f"{operator} needs {expected_type.value}, not {_describe_type(expression)}")
        return expression

    def _compile_tree(self, tree: ParseTree) -> _Expression:
        if self._depth == MAX_SELECTOR_DEPTH:
            raise create_error(f"it is nested more than {MAX_SELECTOR_DEPTH} levels deep")
        self.node_count += 1
        self._depth += 1
        expression: _Expression = getattr(self, f"_compile_{tree.data}")(*tree.children)
        self._depth -= 1
        return expression

    def _compile_disjunction(self, *operands: ParseTree) -> _Expression:
        conditions = [self.compile_operand(operand, ValueType.BOOLEAN, "OR") for operand in operands]
        return _build_connective(conditions, deciding_value=True)

    def _compile_conjunction(self, *operands: ParseTree) -> _Expression:
        conditions = [self.compile_operand(operand, ValueType.BOOLEAN, "AND") for operand in operands]
        return _build_connective(conditions, deciding_value=False)

    def _compile_logical_not(self, operand: ParseTree) -> _Expression:
        return _build_condition(self.compile_operand(operand, ValueType.BOOLEAN, "NOT"), is_negated=True)

    def _compile_comparison(self, left_tree: ParseTree, token: Token, right_tree: ParseTree) -> _Expression:
        symbol = str(token)
        if symbol not in EQUALITY_OPERATORS:
            operands = (self._compile_typed_tree(tree, ValueType.NUMBER, symbol) for tree in (left_tree, right_tree))
            return _build_condition(_build_comparison(symbol, *operands))
        left, right = self._compile_tree(left_tree), self._compile_tree(right_tree)
        if left.value_type and right.value_type and left.value_type is not right.value_type:
            raise create_error(f"{symbol} cannot compare {_describe_type(left)} with {_describe_type(right)}")
        return _build_condition(_build_comparison(symbol, left, right))

    def _compile_between(self, operand: ParseTree, negated: ParseTree | None, *bounds: ParseTree) -> _Expression:
        value, low, high = (self._compile_typed_tree(tree, ValueType.NUMBER, "BETWEEN") for tree in (operand, *bounds))
        low_symbol, high_symbol = ("<", ">") if negated else (">=", "<=")
        conditions = [_build_comparison(low_symbol, value, low), _build_comparison(high_symbol, value, high)]
        return _build_connective(conditions, deciding_value=negated is not None)

    def _compile_membership(self, operand: ParseTree, negated: ParseTree | None, *item_trees: ParseTree) -> _Expression:
        node_count = self.node_count
        items = [self._compile_tree(tree) for tree in item_trees]
        # The items form a set, so their number does not affect the cost.
        self.node_count = node_count
        item_type = items[0].value_type
        if item_type is None or any(item.constant is None or item.value_type is not item_type for item in items):
            raise create_error("IN needs a list of literals of one type. A string is in single quotes")
        get_value = self.compile_operand(operand, item_type, "IN with this list")
        constants = frozenset(item.constant for item in items)

        def is_member(variables: Variables) -> Value:
            value = get_value(variables)
            return None if value is None else value in constants and VALUE_TYPES[type(value)] is item_type

        return _build_condition(is_member, is_negated=negated is not None)

    def _compile_like(
        self, operand: ParseTree, negated: ParseTree | None, pattern_token: Token, escape_token: Token | None
    ) -> _Expression:
        get_value = self.compile_operand(operand, ValueType.STRING, "LIKE")
        escape = None if escape_token is None else syntax.decode_quoted(escape_token)
        pattern = LikePattern(syntax.decode_quoted(pattern_token), escape)
        self.node_count += 2 + pattern_token.count("%")
        self.search_width += pattern.search_width

        def is_like(variables: Variables) -> Value:
            value = get_value(variables)
            return None if value is None else type(value) is str and pattern.matches(value)

        return _build_condition(is_like, is_negated=negated is not None)

    def _compile_null_test(self, operand: ParseTree, negated: ParseTree | None) -> _Expression:
        get_value = self._compile_tree(operand).evaluate
        return _build_condition(lambda variables: get_value(variables) is None, is_negated=negated is not None)

    def _compile_sum(self, first_operand: ParseTree, *symbols_and_operands: Any) -> _Expression:
        symbols = [str(token) for token in symbols_and_operands[::2]]
        get_first = self.compile_operand(first_operand, ValueType.NUMBER, symbols[0])
        steps = [
            (symbol, self.compile_operand(operand, ValueType.NUMBER, symbol))
            for symbol, operand in zip(symbols, symbols_and_operands[1::2], strict=True)
        ]
        self.node_count += len(steps)

        def calculate_result(variables: Variables) -> Value:
            result = get_first(variables)
            for symbol, get_operand in steps:
                result = calculate_value(symbol, result, get_operand(variables))
            return result

        return _Expression(calculate_result, ValueType.NUMBER)

    _compile_product = _compile_sum

    def _compile_signed(self, sign: Token, operand: ParseTree) -> _Expression:
        factor = -1 if sign == "-" else 1
        token: Any = operand.children[0]
        if operand.data == "literal" and token.type == "INTEGER":
            return _build_constant(syntax.decode_integer(token, is_negative=factor < 0))
        if operand.data == "literal" and token.type == "FLOAT":
            return _build_constant(factor * syntax.decode_float(token))
        get_value = self.compile_operand(operand, ValueType.NUMBER, str(sign))
        return _Expression(lambda variables: calculate_value("*", factor, get_value(variables)), ValueType.NUMBER)

    def _compile_identifier(self, token: Token) -> _Expression:
        name = str(token) if token.type == "IDENTIFIER" else syntax.decode_quoted(token)
        self.identifiers.add(name)
        return _Expression(lambda variables: convert_value(variables.get(name)), None, identifier=name)

    def _compile_literal(self, token: Token) -> _Expression:
        match token.type:
            case "STRING":
                return _build_constant(syntax.decode_quoted(token))
            case "INTEGER":
                return _build_constant(syntax.decode_integer(token, is_negative=False))
            case "FLOAT":
                return _build_constant(syntax.decode_float(token))
        return _build_constant(token.type == "TRUE")


def _describe_type(expression: _Expression) -> str:
    return expression.value_type.value if expression.value_type else "an identifier"


def _build_constant(value: bool | int | float | str) -> _Expression:
    return _Expression(lambda _: value, VALUE_TYPES[type(value)], value)


def _build_comparison(symbol: str, left: _Expression, right: _Expression) -> _Evaluator:
    if left.identifier is not None and right.constant is not None:
        return _build_literal_comparison(symbol, left.identifier, right.constant)
    get_left, get_right = left.evaluate, right.evaluate
    return lambda variables: compare_values(symbol, get_left(variables), get_right(variables))


def _build_literal_comparison(symbol: str, identifier: str, literal: Value) -> _Evaluator:
    """Return the commonest condition. A value of the literal's class is compared with no further Python call."""
    literal_class, compare = type(literal), COMPARISON_OPERATORS[symbol]

    def compare_with_literal(variables: Variables) -> Value:
        value = variables.get(identifier)
        if type(value) is literal_class and (type(value) is not int or MIN_LONG <= value <= MAX_LONG):
            return compare(value, literal)
        return None if value is None else compare_values(symbol, convert_value(value), literal)

    return compare_with_literal


def _build_condition(evaluate: _Evaluator, *, is_negated: bool = False) -> _Expression:
    def evaluate_negation(variables: Variables) -> Value:
        value = evaluate(variables)
        return not value if type(value) is bool else None

    return _Expression(evaluate_negation if is_negated else evaluate, ValueType.BOOLEAN)


def _build_connective(conditions: list[_Evaluator], *, deciding_value: bool) -> _Expression:
    """Return OR if `deciding_value` is true, and AND if it is false. An operand that is no boolean is unknown."""
    neutral_value = not deciding_value

    def evaluate(variables: Variables) -> Value:
        result: Value = neutral_value
        for condition in conditions:
            value = condition(variables)
            if value is deciding_value:
                return value
            if value is not neutral_value:
                result = None
        return result

    return _build_condition(evaluate)
