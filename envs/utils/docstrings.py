"""Reads the strings that stand below attributes in the source, which Python itself throws away."""

import ast
import inspect
import itertools
import textwrap


def attribute_docstrings(kind: type) -> dict[str, str]:
    """For the attributes that this class itself declares. A class without a source file, as in a notebook, has none."""
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(kind))).body
    except (OSError, TypeError, SyntaxError):
        return {}
    found = {}
    for node in ast.walk(definition):
        if not isinstance(node, ast.ClassDef | ast.FunctionDef):
            continue
        for statement, following in itertools.pairwise(node.body):
            match statement, following:
                case (ast.AnnAssign(target=target) | ast.Assign(targets=[target]), ast.Expr(ast.Constant(str(text)))):
                    found[ast.unparse(target).removeprefix("self.")] = " ".join(text.split())
    return found
