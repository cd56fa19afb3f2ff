"""From the text of an Agda file to its data declarations, each constructor's type as a tree."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from compnets._support.errors import CompnetsError
from compnets.algebra.words import DEEPEST_NESTING

# A name, or a tuple of an operator and its operands. Application is "$", and a lambda is ("λ", name, body).
Term = str | tuple["Term", ...]

_LEXEME = re.compile(
    r'\{-|-\}|--[^\n]*|"(?:[^"\\\n]|\\.)*"|\n|[(){};]|\\(?=\S)|λ(?= )|(?:(?!-\})[^\s(){};"])+'
)
_COMMENT = re.compile(r"\{-|-\}|\n")
_INFIX = (("≡",), ("∙", "∙∙", "·", "•"))  # loosest first


class Token(NamedTuple):
    text: str
    line: int
    column: int


class Data(NamedTuple):
    name: str
    header: list[Token]  # from `data` to `where`
    constructors: list[list[Token]]


def refusal(token: Token, cause: str) -> CompnetsError:
    return CompnetsError(f"line {token.line}: {cause}")


def declarations(text: str) -> Iterator[Data]:
    tokens = list(_tokens(text))
    for start, first in enumerate(tokens):
        if first.text != "data":
            continue
        end = start + 1
        while end < len(tokens) and (tokens[end].line == first.line or tokens[end].column > first.column):
            if tokens[end].text == "data":
                raise refusal(tokens[end], "a declaration cannot stand inside another")
            end += 1
        block = tokens[start:end]
        body = next((index + 1 for index, token in enumerate(block) if token.text == "where"), len(block))
        constructors: list[list[Token]] = [[]]
        for token in block[body:]:
            if token.text == ";" or token.column <= block[body].column:
                constructors.append([])
            constructors[-1] += [token] * (token.text != ";")
        yield Data(block[1].text if len(block) > 1 else "", block[:body], list(filter(None, constructors)))


def _tokens(text: str) -> Iterator[Token]:
    at, line, line_start, comments = 0, 1, 0, list[Token]()
    while match := (_COMMENT if comments else _LEXEME).search(text, at):
        lexeme, at = match[0], match.end()
        if lexeme == "\n":
            line, line_start = line + 1, at
        elif lexeme == "{-":
            comments.append(Token(lexeme, line, 0))
        elif comments:
            comments.pop()
        elif not lexeme.startswith("--"):
            yield Token({"\\": "λ", "->": "→"}.get(lexeme, lexeme), line, match.start() - line_start)
    if comments:
        raise refusal(comments[0], "this comment never ends")


class TermReader:
    def __init__(self, tokens: list[Token], before: Token) -> None:
        self._tokens, self._at, self._before = tokens, 0, before

    def whole(self) -> Term:
        term = self._term(0, 0)
        if self._peek():
            raise self._fault()
        return term

    def _term(self, level: int, depth: int) -> Term:
        if level == len(_INFIX):
            return self._application(depth)
        operands = [self._term(level + 1, depth)]
        while self._peek() in _INFIX[level]:
            self._at += 1
            operands.append(self._term(level + 1, depth))
        return (_INFIX[level][0], *operands) if len(operands) > 1 else operands[0]

    def _application(self, depth: int) -> Term:
        if depth > DEEPEST_NESTING:
            raise refusal(
                self._tokens[self._at - 1], f"brackets nest deeper than the limit of {DEEPEST_NESTING}"
            )
        parts: list[Term] = []
        while (text := self._peek()) and text not in (")", "⁻¹", *_INFIX[0], *_INFIX[1]):
            if text in ("{", "}", "→", ":", "∀", "="):
                raise self._fault()
            self._at += 1
            if text == "(":
                parts.append(self._term(0, depth + 1))
                self._take(")")
            elif text == "λ":
                name = self._take(None)
                self._take("→")
                parts.append(("λ", name, self._term(0, depth + 1)))
            else:
                parts.append(text)
        if not parts:
            raise self._fault()
        term, inverted = ("$", *parts) if len(parts) > 1 else parts[0], False
        while self._peek() == "⁻¹":
            self._at, inverted = self._at + 1, not inverted
        return ("$", "sym", term) if inverted else term

    def _peek(self) -> str:
        return self._tokens[self._at].text if self._at < len(self._tokens) else ""

    def _take(self, wanted: str | None) -> str:
        if not (text := self._peek()) or wanted not in (None, text):
            raise self._fault()
        self._at += 1
        return text

    def _fault(self) -> CompnetsError:
        if not self._peek():
            return refusal((self._tokens or [self._before])[-1], "the type ends too soon")
        why = ": constructors take no arguments" if self._peek() in ("→", ":", "∀") else ""
        return refusal(self._tokens[self._at], f"{self._peek()[:40]!r} is not supported here{why}")
