"""Parsing a SQL condition on one item's attributes into a Polars expression.

The text can come from an HTTP client, so its tokens are validated before Polars reads it. Polars accepts subqueries
and functions that allocate without bound, and its parse time is cubic in the operator count and exponential in the
nesting of IN and BETWEEN.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from kinrec.utils.errors import KinrecError, build_unknown_name_error

MAX_LENGTH, MAX_DEPTH = 20_000, 8
#: The limit on the tokens other than literals, commas and parentheses.
MAX_TERMS = 150
KEYWORDS = (
    "and", "any", "between", "current_date", "date", "distinct", "false", "from", "ilike", "in", "interval", "is",
    "like", "not", "null", "or", "timestamp", "true",
)  # fmt: skip
FUNCTIONS = (
    "abs", "array_contains", "array_length", "ceil", "coalesce", "day", "ends_with", "floor", "length", "lower",
    "month", "now", "round", "starts_with", "trim", "upper", "year",
)  # fmt: skip
TOKEN_PATTERN = re.compile(
    r"""(?P<space>\s+)
    |(?P<string>(?<![\w&])'(?:[^']|'')*')
    |(?P<quoted>"(?:[^"]|"")+")
    |(?P<number>(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?(?![\w.]))
    |(?P<word>[^\W\d]\w*)
    |(?P<punctuation>[(),])
    |(?P<operator>(?!--|/\*)(?:<>|!=|[<>=]=?|[-+*/%]))
    |(?P<invalid>.)""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
EQUALITY_OPERATORS, INEQUALITY_OPERATORS = ("=", "=="), ("<>", "!=")
ORDER_OPERATORS = ("<", "<=", ">", ">=", "between", "and")


class Token(NamedTuple):
    #: A group name of TOKEN_PATTERN, with "column", "keyword" and "function" instead of "word" and "quoted".
    kind: str
    #: The name of a column, the lower-case spelling of a keyword or function, or else the source text.
    text: str

    @property
    def sql(self) -> str:
        return '"' + self.text.replace('"', '""') + '"' if self.kind == "column" else self.text

    def is_keyword(self, *keywords: str) -> bool:
        return self.kind == "keyword" and self.text in keywords


def parse_condition(text: str, schema: Mapping[str, pl.DataType]) -> pl.Expr:
    """Return the expression of `text`, which may read the columns of `schema`. Polars' own errors propagate."""
    if len(text) > MAX_LENGTH:
        raise KinrecError(f"The expression has {len(text):,} characters, but the limit is {MAX_LENGTH:,}.")
    tokens = list(_split_tokens(text, schema))
    _check_complexity(tokens)
    # Without the parentheses, Polars would read a trailing word as an alias.
    return pl.sql_expr(f"({' '.join(_adapt_literals(tokens, schema))})")


def _split_tokens(text: str, schema: Mapping[str, pl.DataType]) -> Iterator[Token]:
    matches = [match for match in TOKEN_PATTERN.finditer(text) if match.lastgroup != "space"]
    for match, next_text in zip(matches, [*(match[0] for match in matches[1:]), ""], strict=False):
        kind, word = str(match.lastgroup), match[0].lower()
        if kind == "invalid":
            raise KinrecError(f"The expression has an unexpected {match[0]!r} at position {match.start() + 1}.")
        if kind not in ("word", "quoted"):
            yield Token(kind, match[0])
        elif next_text == "(" and word not in KEYWORDS:
            if word not in FUNCTIONS:
                raise build_unknown_name_error("function", match[0], FUNCTIONS)
            yield Token("function", word)
        elif word in KEYWORDS and (match[0] not in schema or next_text.startswith("'")):
            yield Token("keyword", word)
        elif (name := match[0][1:-1].replace('""', '"') if kind == "quoted" else match[0]) in schema:
            yield Token("column", name)
        else:
            error = build_unknown_name_error("column", name, schema)
            raise KinrecError(f"{error} Put text in single quotes, and a column name with spaces in double quotes.")


@dataclass
class _Level:
    """The state of one level of parentheses."""

    #: Whether the level, and its current operand of AND or OR, contain an IN or a BETWEEN.
    has_range_test: bool = False
    operand_has_range_test: bool = False
    #: Whether the next AND belongs to a BETWEEN.
    expects_upper_bound: bool = False


def _check_complexity(tokens: list[Token]) -> None:
    if sum(token.kind not in ("string", "number", "punctuation") for token in tokens) > MAX_TERMS:
        raise KinrecError(f"The expression has more than {MAX_TERMS} columns and operators. Use IN for many values.")
    levels = [_Level()]
    for token in tokens:
        level = levels[-1]
        if token == ("punctuation", "("):
            levels.append(_Level())
        elif token == ("punctuation", ")"):
            if len(levels) == 1:
                raise KinrecError("The expression has an unmatched ')'.")
            if levels.pop().has_range_test:
                levels[-1].has_range_test = levels[-1].operand_has_range_test = True
        elif token.is_keyword("in", "between"):
            if level.operand_has_range_test:
                raise KinrecError("The left operand of IN or BETWEEN must not contain another IN or BETWEEN.")
            levels[-1] = _Level(True, True, token.text == "between")
        elif token.is_keyword("and", "or"):
            levels[-1] = _Level(level.has_range_test, level.expects_upper_bound)
        if len(levels) > MAX_DEPTH + 1:
            raise KinrecError(f"The expression nests parentheses more than {MAX_DEPTH} deep.")


def _adapt_literals(tokens: list[Token], schema: Mapping[str, pl.DataType]) -> list[str]:
    """Return the SQL of `tokens`, with each literal converted to the type of the column that it is compared with.

    Polars rejects `category_id = 5` for text, `published > '2024-01-01'` for dates, and `genres = 'Drama'` for tags.
    """
    parts, dtype, operator = list[str](), None, ""
    for position, token in enumerate(tokens):
        sql = token.sql
        if token.kind == "column":
            dtype, operator = schema[token.text], ""
            if dtype == pl.List:
                sql = _adapt_tags(token, tokens[position + 1 : position + 3])
        elif token.kind in ("string", "number"):
            is_equality = operator in (*EQUALITY_OPERATORS, *INEQUALITY_OPERATORS)
            if token.kind == "number" and dtype in (pl.String, pl.List) and (is_equality or operator == "in"):
                sql = f"'{sql}'"
            if token.kind == "string" and dtype == pl.Datetime and (is_equality or operator in ORDER_OPERATORS):
                sql = f"{'TIMESTAMP' if ':' in sql else 'DATE'} {sql}"
            if dtype == pl.List and is_equality and parts[-1] == operator and parts[-2].startswith('"'):
                negation = "NOT " * (parts.pop() in INEQUALITY_OPERATORS)
                sql = f"({negation}ARRAY_CONTAINS({parts.pop()}, {sql}))"
        elif token.kind == "function":
            dtype = None
        elif token.kind != "punctuation":
            operator = token.text
        elif token.text == ")":
            dtype = None
        parts.append(sql)
    return parts


def _adapt_tags(column: Token, next_tokens: list[Token]) -> str:
    """Return the SQL of a column of tags. LIKE matches their concatenation."""
    operator = next((token for token in next_tokens if not token.is_keyword("not")), column)
    if operator.is_keyword("in"):
        raise KinrecError(
            f"IN does not apply to the tags of {column.text!r}. Write {column.text} = 'a' OR ... instead."
        )
    return f"ARRAY_TO_STRING({column.sql}, '|')" if operator.is_keyword("like", "ilike") else column.sql
