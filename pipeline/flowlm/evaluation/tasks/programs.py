"""From a response to the program that is tested: EvalPlus's sanitizer, and the single-function alias."""

import ast
import itertools
import warnings
from functools import lru_cache
from unittest.mock import patch


def parse_program(code: str) -> ast.Module | None:
    """None if the text is not Python. Nothing is run."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(code)
    except (SyntaxError, ValueError, MemoryError, RecursionError):
        return None


@lru_cache(maxsize=8)
def longest_valid_lines(text: str) -> str:
    """What EvalPlus's `code_extract` returns. It parses every run of lines; this starts with the longest."""
    lines = text.split("\n")
    filled = [0, *itertools.accumulate(bool(line.strip()) for line in lines)]
    best, longest = lines[0], 0
    for start in range(len(lines)):
        shortest_better = longest + 1
        for stop in range(len(lines), start + 1, -1):
            length = filled[stop] - filled[start]
            if length < shortest_better:
                break
            code = "\n".join(lines[start:stop])
            if parse_program(code) is not None:
                # Go on through trailing blank lines: of equals, EvalPlus keeps the first to end.
                best, longest, shortest_better = code, length, length
    return best


def sanitize(response: str, entry_point: str | None) -> str:
    import evalplus.sanitize

    text = response.encode(errors="replace").decode()
    try:
        with patch.object(evalplus.sanitize, "code_extract", longest_valid_lines):
            return evalplus.sanitize.sanitize(text, entry_point)
    except RecursionError:  # A model stuck on "+ 1" writes a deeper tree than the sanitizer can walk.
        return longest_valid_lines(text)


def defined_names(module: ast.Module) -> set[str]:
    """The names that a module's own statements define, import or assign."""
    names: set[str] = set()
    for node in module.body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names.update(alias.asname or alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            parts = (part for target in targets for part in ast.walk(target))
            names.update(
                part.id for part in parts if isinstance(part, ast.Name) and type(part.ctx) is ast.Store
            )
    return names


def sanitize_with_alias(response: str, entry_point: str) -> str:
    """As `sanitize`, but a program's only function counts as `entry_point`, whatever it is called."""
    code = sanitize(response, None)
    module = parse_program(code)
    if module is None:
        return code
    if entry_point in defined_names(module):
        return sanitize(code, entry_point)
    functions = [node for node in module.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    if len(functions) != 1:
        return code
    lines = code.split("\n")
    lines.insert(functions[0].end_lineno or len(lines), f"{entry_point} = {functions[0].name}")
    return sanitize("\n".join(lines), entry_point)
