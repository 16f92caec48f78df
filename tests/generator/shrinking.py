"""Makes a failing program small: fewer pieces, then fewer statements, then simpler expressions.

Greedy, and it knows no rule: it edits syntax trees, and keeps each edit after which the program still fails. An edit
that leaves a name undefined costs only an eager run. Any other costs a trace, so the coarse edits come first.
"""

import ast
import copy
from dataclasses import replace

from generator.program import LISTS, Piece, Place

MOST_TRIALS = 80
_IN_THE_LOOP = (Place.ROWS, Place.BATCH, Place.BEFORE_CALL, Place.AFTER_CALL)


def shrink(program, still_fails, most_trials=MOST_TRIALS):
    """`still_fails` takes a Program."""
    tried = set()
    for simpler in (
        _with_one_piece,
        _with_fewer_pieces,
        _in_a_module,
        _with_fewer_statements,
        _with_simpler_expressions,
    ):
        position = 0  # Edits before this one have been tried, and would most likely fail to help again.
        while position < len(candidates := list(simpler(program))) and len(tried) < most_trials:
            candidate = candidates[position]
            is_new = repr(candidate) not in tried
            tried.add(repr(candidate))
            if is_new and still_fails(candidate):
                program = candidate
            else:
                position += 1
    return _without_unused_arguments(program, still_fails)


def _with_one_piece(program):
    if len(program.pieces) > 2:
        for piece in reversed(program.pieces):
            yield replace(program, pieces=(piece,))


def _with_fewer_pieces(program):
    for piece in program.pieces:
        yield replace(program, pieces=tuple(other for other in program.pieces if other is not piece))


def _in_a_module(program):
    if program.in_function:
        yield replace(program, in_function=False)


def _with_fewer_statements(program):
    return _edited(program, _statement_edits, LISTS)


def _with_simpler_expressions(program):
    return _edited(program, _expression_edits, (*LISTS, *_IN_THE_LOOP))


def _without_unused_arguments(program, still_fails):
    for name in _arguments(program):
        pieces = [
            Piece(piece.rule, {place: _without_lines(code, name) for place, code in piece.code.items()})
            for piece in program.pieces
        ]
        is_only_assigned = all(name not in code for piece in pieces for code in piece.code.values())
        if is_only_assigned and still_fails(candidate := replace(program, pieces=tuple(pieces))):
            program = candidate
    return program


def _arguments(program):
    return [name for piece in program.pieces for name in piece.code.get(Place.ARGUMENTS, "").splitlines()]


def _without_lines(code, name):
    return "\n".join(line for line in code.splitlines() if line != name and not line.startswith(f"{name} = "))


def _edited(program, edits, spared_places):
    for index, piece in enumerate(program.pieces):
        for place, code in reversed(piece.code.items()):
            if place in spared_places:
                continue
            for simpler in edits(ast.parse(code)):
                changed = Piece(piece.rule, {**piece.code, place: ast.unparse(simpler)})
                yield replace(program, pieces=(*program.pieces[:index], changed, *program.pieces[index + 1 :]))


def _statement_edits(tree):
    """Deletes a statement, or puts one of its blocks in its place."""
    for number, node in enumerate(ast.walk(tree)):
        for field in ("body", "orelse", "finalbody"):
            statements = getattr(node, field, None)
            for index, statement in enumerate(statements if isinstance(statements, list) else ()):
                replacements = [[]]
                if isinstance(statement, ast.If | ast.With | ast.Try):
                    replacements += filter(None, (statement.body, getattr(statement, "orelse", None)))
                for replacement in replacements:
                    rest = [*statements[:index], *replacement, *statements[index + 1 :]]
                    if rest or node is tree or field == "orelse":
                        yield _with_field(tree, number, field, rest)


def _expression_edits(tree):
    """Puts one of an expression's operands in its place."""
    for number, node in enumerate(ast.walk(tree)):
        for field, value in ast.iter_fields(node):
            if isinstance(node, ast.Expr):
                continue  # A call that is a statement is there for its effect.
            if isinstance(value, ast.expr):
                for operand in _operands(value):
                    yield _with_field(tree, number, field, operand)
            elif isinstance(value, list):
                for index, item in enumerate(value):
                    for operand in _operands(item):
                        yield _with_field(tree, number, field, [*value[:index], operand, *value[index + 1 :]])


def _operands(node):
    match node:
        case ast.BinOp(left, _, right):
            operands = [left, right]
        case ast.UnaryOp(_, operand):
            operands = [operand]
        case ast.BoolOp(_, operands):
            pass
        case ast.Compare(left, _, others):
            operands = [left, *others]
        case ast.IfExp(test, body, orelse):
            operands = [body, orelse, test]
        case ast.Call(_, operands):
            pass
        case _:
            operands = []
    return [operand for operand in operands if any(isinstance(part, ast.Name) for part in ast.walk(operand))]


def _with_field(tree, number, field, value):
    edited = copy.deepcopy(tree)
    setattr(list(ast.walk(edited))[number], field, value)
    return edited
