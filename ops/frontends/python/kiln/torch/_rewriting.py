"""Finds chains of calls in a module's method, and makes a copy of it that runs each as one call.

A chain is `self.b(self.a(x))`, or `x = self.a(x)` followed at once by `x = self.b(x)`. Nothing else
can see the value between the two calls, whatever branches the code takes and whatever the module's
state. A trace could show that only for the path that it happened to follow.

A function is left alone unless its source is at hand and compiles to the code that is loaded.
"""

import ast
import contextlib
import dis
import functools
import inspect
import types
from typing import Any

# The dotted names of the callees, innermost first, with "self" for the first argument.
Chain = tuple[str, ...]
ATTENTION = "scaled_dot_product_attention"
ROTARY = "apply_rotary_pos_emb"
# For each function that Kiln may stand in for, the method that is given it and its arguments.
STAND_INS = {ATTENTION: "_kiln_attention", ROTARY: "_kiln_rotary"}


def _compile(definition: ast.FunctionDef, like: types.CodeType) -> types.CodeType:
    module = ast.fix_missing_locations(ast.Module([definition], []))
    constants = compile(module, like.co_filename, "exec", dont_inherit=True).co_consts
    return next(c for c in constants if isinstance(c, types.CodeType) and c.co_name == like.co_name)


def _outline(code: types.CodeType) -> list[object]:
    """Its names, constants and operators in order. The rest varies with what is round it."""
    kinds = {*dis.hasname, *dis.haslocal, *dis.hasconst, *dis.hascompare, dis.opmap["BINARY_OP"]}
    values = (step.argval for step in dis.get_instructions(code) if step.opcode in kinds)
    return [_outline(value) if isinstance(value, types.CodeType) else value for value in values]


@functools.cache
def _source_of(function: Any) -> str | None:
    if not isinstance(function, types.FunctionType):
        return None
    code = function.__code__
    if code.co_freevars or not code.co_argcount or {"locals", "vars"} & set(code.co_names):
        return None
    try:
        lines, first = inspect.getsourcelines(code)
        # Tracebacks keep their lines and columns.
        source = "\n" * (first - 2) + "if True:\n" + "".join(lines)
        return source if _outline(_compile(_parse(source), code)) == _outline(code) else None
    except (OSError, SyntaxError, StopIteration):
        return None


def _parse(source: str) -> ast.FunctionDef:
    return next(node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef))


class _Rewriter(ast.NodeTransformer):
    def __init__(self, code: types.CodeType, wanted: tuple[Chain, ...]) -> None:
        self._code, self._wanted, self._self = code, wanted, code.co_varnames[0]
        self.found: list[Chain] = []

    def _name_of(self, callee: ast.expr) -> str | None:
        if isinstance(callee, ast.Attribute):
            owner = self._name_of(callee.value)
            return owner and f"{owner}.{callee.attr}"
        if not isinstance(callee, ast.Name):
            return None
        if callee.id == self._self:
            return "self"
        return (
            None if callee.id in (*self._code.co_varnames, *self._code.co_cellvars) else callee.id
        )

    def _links(self, node: ast.expr | None) -> list[ast.Call]:
        """The calls with one argument that it consists of, innermost first."""
        is_link = (
            isinstance(node, ast.Call)
            and len(node.args) == 1
            and not isinstance(node.args[0], ast.Starred)
            and not node.keywords
            and self._name_of(node.func)
        )
        return [*self._links(node.args[0]), node] if is_link else []  # type: ignore

    def _target_of(self, statement: ast.stmt) -> str | None:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)]) if name not in self._code.co_cellvars:
                return name
        return None

    def _joined(self, statements: list[Any]) -> list[ast.stmt]:
        """Turns `x = a(y); x = b(x)` into `x = b(a(y))`."""
        joined: list[Any] = []
        for statement in statements:
            name = self._target_of(joined[-1]) if joined else None
            if name and (isinstance(statement, ast.Return) or self._target_of(statement) == name):
                links = self._links(statement.value)
                argument = links[0].args[0] if links and self._links(joined[-1].value) else None
                if isinstance(argument, ast.Name) and argument.id == name:
                    links[0].args[0] = joined.pop().value
            joined.append(statement)
        return joined

    def rewrite(self, definition: ast.FunctionDef) -> None:
        nodes = list(ast.walk(definition))[1:]
        # A handler could see a value between calls, and an inner function has other variables.
        scopes = (ast.Try, ast.TryStar, ast.FunctionDef, ast.Lambda, ast.ClassDef, ast.Global)
        if any(isinstance(node, scopes) for node in nodes):
            return
        for node in (definition, *nodes):
            for field in ("body", "orelse"):
                if isinstance(getattr(node, field, None), list):
                    setattr(node, field, self._joined(getattr(node, field)))
        self.generic_visit(definition)

    def _method(self, name: str) -> ast.expr:
        return ast.Attribute(ast.Name(self._self, ast.Load()), name, ast.Load())

    def visit_Call(self, node: ast.Call) -> Any:
        callee = self._name_of(node.func)
        if callee and (stand_in := STAND_INS.get(callee.rpartition(".")[2])):
            self.found.append((callee,))
            if (callee,) in self._wanted:
                node.func, node.args = self._method(stand_in), [node.func, *node.args]
        links = self._links(node)
        for start in range(len(links) - 1):
            chain = tuple(str(self._name_of(link.func)) for link in links[start:])
            self.found.append(chain)
            if chain in self._wanted:
                callees = [link.func for link in links[start:]]
                arguments = [self.visit(links[start].args[0]), *callees]
                return ast.copy_location(ast.Call(self._method("_kiln_chain"), arguments, []), node)
        return self.generic_visit(node)


def _holds(cell: types.CellType, value: object) -> bool:
    with contextlib.suppress(ValueError):  # It is empty.
        return cell.cell_contents is value
    return False


def undecorated(function: Any) -> Any:
    """Looks through the decorators that `rewritten` can put round another function."""
    inner = getattr(function, "__wrapped__", None)
    cells = getattr(function, "__closure__", None) or ()
    is_wrapper = isinstance(inner, types.FunctionType) and any(_holds(c, inner) for c in cells)
    return undecorated(inner) if is_wrapper else function


@functools.cache
def chains_in(function: Any) -> list[Chain]:
    """Every chain and every stretch of one. A call with a stand-in counts as a chain of one."""
    function = undecorated(function)
    if (source := _source_of(function)) is None:
        return []
    rewriter = _Rewriter(function.__code__, ())
    rewriter.rewrite(_parse(source))
    return rewriter.found


def rewritten(function: Any, chains: tuple[Chain, ...]) -> Any:
    """Calls self._kiln_chain(x, *callees) for each of these, or else the callee's stand-in."""
    code, cells = function.__code__, None
    if undecorated(function) is not function:
        inner = rewritten(function.__wrapped__, chains)
        cells = tuple(
            types.CellType(inner) if _holds(cell, function.__wrapped__) else cell
            for cell in function.__closure__
        )
    elif (source := _source_of(function)) is None:
        return function
    else:
        definition = _parse(source)
        _Rewriter(code, chains).rewrite(definition)
        code = _compile(definition, code)
    copy = types.FunctionType(code, function.__globals__, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function)
