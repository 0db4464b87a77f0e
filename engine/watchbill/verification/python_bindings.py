"""Detection of changes to a Python test module that replace a test or its subject without editing its
lines.
"""

import ast
import re
import warnings
from collections import Counter
from collections.abc import Iterator

_FUNCTION_NODES = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITION_NODES = (*_FUNCTION_NODES, ast.ClassDef)
# A runner looks these names up, so defining one changes tests that exist.
_HOOK_NAME_PATTERN = re.compile(
    r"load_tests|run|__call__|__getattr\w*|_callTestMethod|assert[A-Z]\w*|fail\w*|set[uU]p(_?[A-Za-z]+)?"
    r"|pytest_\w+"
)

_Binding = tuple[str, str, str]
"""The enclosing scope, the name or attribute that is bound, and the statement that binds it."""


def describe_rebindings(old_source: str, new_source: str) -> Iterator[str]:
    """Yield a description of each statement of `new_source` that can alter the tests of `old_source`."""
    old_module, new_module = _parse_module(old_source), _parse_module(new_source)
    if not old_module or not new_module:
        return
    old_bindings, new_bindings = (
        Counter(_list_bindings(old_module, "")),
        Counter(_list_bindings(new_module, "")),
    )
    old_names = {(scope, name) for scope, name, _ in old_bindings}
    old_scopes = {"", *(f"{scope}{name}." for scope, name, _ in old_bindings)}
    imported = {name for _, name, statement in new_bindings if statement.startswith(("import ", "from "))}
    for scope, name, statement in new_bindings - old_bindings:
        root = name.partition(".")[0]
        is_existing = (scope, root) in old_names or ("", root) in old_names
        if name != root:
            is_rebinding = root not in ("sys", "os", "self", "cls") and (is_existing or root in imported)
        else:
            is_hook = bool(old_bindings) and (name == "*" or bool(_HOOK_NAME_PATTERN.fullmatch(name)))
            is_rebinding = is_existing or is_hook
        if is_rebinding and scope in old_scopes:
            yield f"adds `{statement[:100]}`, which can replace a test or what it tests"
    old_statements = {ast.dump(statement) for statement in old_module.body}
    for node in new_module.body if old_bindings else ():
        if ast.dump(node) not in old_statements and _has_side_effect(node):
            yield f"adds `{_summarize_statement(node)[:100]}`, which runs before the tests"


def _parse_module(source: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _list_bindings(parent: ast.AST, scope: str) -> Iterator[_Binding]:
    pending = [(child, child) for child in ast.iter_child_nodes(parent)]
    while pending:
        node, statement = pending.pop()
        statement = node if isinstance(node, ast.stmt) else statement
        if isinstance(node, _DEFINITION_NODES):
            decorators = "".join(f"@{ast.unparse(decorator)} " for decorator in node.decorator_list)
            keyword = "class" if isinstance(node, ast.ClassDef) else "def"
            yield scope, "*" if "autouse" in decorators else node.name, f"{decorators}{keyword} {node.name}"
            yield from _list_bindings(node, f"{scope}{node.name}.")
        elif isinstance(node, ast.Import):
            for alias in node.names:
                name = alias.asname or alias.name.partition(".")[0]
                yield scope, name, f"import {ast.unparse(alias) if alias.asname else name}"
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            for alias in node.names:
                yield scope, alias.asname or alias.name, f"from {module} import {ast.unparse(alias)}"
        elif isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and not isinstance(
            node.ctx, ast.Load
        ):
            yield scope, ast.unparse(node).replace("[", ".["), _summarize_statement(statement)
        elif not isinstance(node, ast.comprehension):
            pending += [(child, statement) for child in ast.iter_child_nodes(node)]


def _has_side_effect(statement: ast.stmt) -> bool:
    """Return whether the module-level `statement` does more than bind a name or assert."""
    if isinstance(statement, ast.Expr):
        return not isinstance(statement.value, ast.Constant) and "sys.path" not in ast.unparse(statement)
    if isinstance(statement, ast.Assign):
        return bool(re.match(r"(globals|vars|locals)\(|sys\.modules", ast.unparse(statement)))
    if isinstance(statement, ast.If) and re.search(r"__name__ ==|TYPE_CHECKING", ast.unparse(statement.test)):
        return False
    return not isinstance(
        statement, (*_DEFINITION_NODES, ast.Import, ast.ImportFrom, ast.AnnAssign, ast.Assert)
    )


def _summarize_statement(statement: ast.AST) -> str:
    return ast.unparse(statement).partition("\n")[0]
