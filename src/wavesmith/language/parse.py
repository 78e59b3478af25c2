"""Expression text to a source graph. The text is Python syntax, parsed and never evaluated."""

import ast
import io
import math
import re
import tokenize
import warnings
from functools import reduce

from wavesmith.errors import Error, excerpt
from wavesmith.language.build import Scope
from wavesmith.language.functions import FUNCTIONS
from wavesmith.language.graph import Node

MAX_CHARACTERS = 20_000
MAX_DEPTH = 100

_BINARY = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**"}
_RELATIONS = {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"}
_INSTEAD = {
    ast.BitXor: "`^` is not a power here; write x ** 2",
    ast.BitAnd: "`&` is not supported; write `and`",
    ast.BitOr: "`|` is not supported; write `or`, or abs(x) for |x|",
    ast.FloorDiv: "`//` is not supported; write /",
    ast.MatMult: "`@` is not supported; the product of matrices is x in ws.gemm",
}
_CONSTANTS = {"inf": math.inf, "pi": math.pi}
_AS_TYPESET = str.maketrans("×·−", "**-")  # pasted from a paper or a manual
_TOO_DEEP = f"the expression nests more than {MAX_DEPTH} deep; name its parts in steps, as in `t = ...; f(t)`"


def parse(text: str, scope: Scope) -> tuple[str, tuple[Node, ...]]:
    """The text in a normal form on one line, and its results."""
    if len(text) > MAX_CHARACTERS:
        raise Error(f"the expression has {len(text)} characters; the limit is {MAX_CHARACTERS}")
    tokens = _tokens(text)
    if not tokens:
        raise Error("the expression is empty; write one such as 'gelu(x * scale + bias)'")
    source = " ".join(tokens)
    try:
        with warnings.catch_warnings(action="ignore"):
            statements = ast.parse(source).body
    except (RecursionError, MemoryError):
        raise Error(_TOO_DEEP) from None
    except (SyntaxError, ValueError) as problem:
        reason = getattr(problem, "msg", str(problem))
        if "too many nested" in reason:
            raise Error(_TOO_DEEP) from None
        hint = "write Python syntax, as in '2 * gelu(x)' or 'a if x > 0 else b'"
        raise Error(f"cannot read {excerpt(text.strip())}: {reason}; {hint}") from None
    results = _Reader(scope).results(statements)
    return _tidy(tokens), results


def _tokens(text: str) -> list[str]:
    """Words and signs. Comments go; a line end separates steps, unless the line plainly goes on."""
    flush_left = "\n".join(line.strip() for line in text.removeprefix("\ufeff").translate(_AS_TYPESET).splitlines())
    tokens: list[str] = []
    try:
        for token in tokenize.generate_tokens(io.StringIO(flush_left).readline):
            word = ";" if token.type == tokenize.NEWLINE else token.string.strip()
            if not word or token.type == tokenize.COMMENT:
                continue
            if word == ";" and (not tokens or tokens[-1] in (";", "+", "-", "*", "/", "**", "=", ",")):
                continue
            tokens.append(word)
    except (tokenize.TokenError, SyntaxError):
        if flush_left.count("(") > 2 * MAX_DEPTH:
            raise Error(_TOO_DEEP) from None
        raise Error(f"cannot read {excerpt(text.strip())}: check that its brackets and quotes match") from None
    return tokens[:-1] if tokens[-1:] == [";"] else tokens


def _tidy(tokens: list[str]) -> str:
    text = " ".join(tokens)
    text = re.sub(r"(?<=\() | (?=[),;])|(?<=\w)(?<!\bif)(?<!\belse)(?<!\band)(?<!\bor)(?<!\bnot) (?=\()", "", text)
    return re.sub(r"(^|(?:[(,=*/<>+-]|\belse|\bif) ?)- ", r"\1-", text)


class _Reader:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.steps: dict[str, Node] = {}

    def results(self, statements: list[ast.stmt]) -> tuple[Node, ...]:
        *steps, last = statements
        for step in steps:
            match step:
                case ast.Assign([ast.Name(name)], value):
                    self.steps[name] = self.read(value)
                case _:
                    raise Error(
                        f"only steps such as `t = x * 2;` may come before the result, not {_quoted(step)}; "
                        "put an expression that runs over several lines in brackets"
                    )
        match last:
            case ast.Expr(value) | ast.Assign([ast.Name()], value):
                parts = value.elts if isinstance(value, ast.Tuple) and value.elts else [value]
                return tuple(self.scope.value(self.read(part)) for part in parts)
        raise Error(f"{_quoted(last)} is not an expression; write one such as 'gelu(x)'")

    def read(self, tree: ast.expr, depth: int = 0) -> Node:
        if depth > MAX_DEPTH:
            raise Error(_TOO_DEEP)
        scope = self.scope

        def read(child: ast.expr) -> Node:
            return self.read(child, depth + 1)

        match tree:
            case ast.Constant(int() | float() as number):
                return scope.number(number)
            case ast.Name(name):
                return self._name(name)
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
                return scope.number(-number if number else -0.0)
            case ast.UnaryOp(ast.USub(), operand):
                return -scope.value(read(operand))
            case ast.UnaryOp(ast.UAdd(), operand):
                return read(operand)
            case ast.UnaryOp(ast.Not(), operand):
                return scope.negation(read(operand))
            case ast.BinOp():
                chain = []  # a long sum is flat to its writer, so it does not count as depth
                while isinstance(tree, ast.BinOp):
                    if type(tree.op) not in _BINARY:
                        raise Error(_INSTEAD.get(type(tree.op), "the operators are + - * / ** and comparisons"))
                    chain.append((_BINARY[type(tree.op)], tree.right))
                    tree = tree.left
                return reduce(lambda left, step: scope.binary(step[0], left, read(step[1])), chain[::-1], read(tree))
            case ast.Compare(left, relations, rights) if all(type(relation) in _RELATIONS for relation in relations):
                values = [read(left), *map(read, rights)]
                tests = [scope.binary(_RELATIONS[type(r)], *values[at : at + 2]) for at, r in enumerate(relations)]
                return reduce(scope.both, tests)
            case ast.BoolOp(ast.And(), operands) if len(operands) <= MAX_DEPTH:
                return reduce(scope.both, map(read, operands))
            case ast.BoolOp(ast.Or(), operands) if len(operands) <= MAX_DEPTH:
                return reduce(scope.either, map(read, operands))
            case ast.IfExp(test, body, otherwise):
                if_true, condition = read(body), read(test)  # inputs are ordered as they are written
                return scope.where(condition, if_true, read(otherwise))
            case ast.Call(ast.Name(name), args, keywords) if len(args) <= MAX_DEPTH:
                return scope.call(name, list(map(read, args)), {str(kw.arg): read(kw.value) for kw in keywords})
            case ast.Attribute(_, name) | ast.Call(ast.Attribute(_, name)):
                instead = f"{name}(x)" if name in FUNCTIONS else "a plain name or function, as in exp(x)"
                raise Error(f"attribute access (.{name}) is not supported; write {instead}")
        raise Error(f"{_quoted(tree)} is not supported; use numbers, names, + - * / **, comparisons and functions")

    def _name(self, name: str) -> Node:
        if name in self.steps:
            return self.steps[name]
        if name in _CONSTANTS and name not in (*self.scope.scalars, *self.scope.formats):
            return self.scope.number(_CONSTANTS[name])
        if name in FUNCTIONS and name not in self.scope.scalars and FUNCTIONS[name].public:
            raise Error(f"{name} is a function; call it, as in {FUNCTIONS[name].signature}, or rename the input")
        return self.scope.name(name)


def _quoted(tree: ast.AST) -> str:
    try:
        return excerpt(ast.unparse(tree))
    except RecursionError:
        return "a deeply nested part"
