"""A hash of the helpers and constants that a task's functions use, to detect edits to them.

The hash is computed from syntax trees, so it does not depend on paths, comments or run-time state.
Starting from each function, names are followed to the top-level statements that define them, in the
same file and in the task's other files.
"""

from __future__ import annotations

import ast
import functools
import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from lm_eval_icl_select._util.hashing import digest, sha256_of_file
from lm_eval_icl_select.task_code.imports import (
    Import,
    SourceFile,
    imports_in,
    is_task_code,
    module_variables_of,
)

DottedName = tuple[str, ...]
"""A name and the attributes that are read from it, such as `("os", "path", "join")`."""

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_DATA_FILE = re.compile(r"[\w./ -]{1,200}\.(jsonl?|[ct]sv|txt|ya?ml)")
_WRITING = {"write", "write_text", "writerow", "dump", "to_csv", "to_json"}
_DYNAMIC_LOOKUPS = ("globals", "eval", "exec")


def code_hash(values: object) -> str | None:
    """Return a hash of the code that the callables in `values` depend on, or None if there is none.

    It covers the data files that the code names. `values` may be nested lists and dicts. The
    source of the callables themselves is not included.
    """
    code = _UsedCode()
    for value in _callables(values):
        code.add_callable(value)
    code.add_side_effects()
    data_files = code.data_files()
    if not (code.statements - code.entry_statements or data_files):
        return None
    definitions = [
        [name, [_as_json(node) for node in nodes if node not in code.entry_statements]]
        for name, nodes in code.definitions.values()
    ]
    contents = sorted(map(sha256_of_file, data_files))
    return digest([sorted({*map(digest, definitions)}), sorted(code.imported), *contents])


def _callables(value: object) -> Iterator[Any]:
    """Yield the callables in nested lists, dicts and partials."""
    if isinstance(value, functools.partial):
        yield from _callables([value.func, value.args, value.keywords])
    elif callable(value):
        yield value
    elif isinstance(value, Mapping):
        yield from _callables(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _callables(item)


class _Module:
    """The top-level statements of a file, indexed by the names that they bind."""

    def __init__(self, path: Path) -> None:
        self.file = SourceFile(path)
        self.body = self.file.tree.body
        self.definitions: dict[str, list[ast.stmt]] = defaultdict(list)
        self.imports: list[Import] = []
        for node in self.body:
            for name in _bound_names(node):
                self.definitions[name].append(node)
            if not isinstance(node, _DEFINITIONS):
                self.imports += imports_in(node)

    def names_reached_from(self, nodes: Iterable[ast.AST]) -> set[str]:
        """Return the names that `nodes` read, directly or through this module's definitions."""
        names: set[str] = set()
        pending = list(nodes)
        while pending:
            new = {dotted[0] for dotted in _free_names(pending.pop())} - names
            names |= new
            pending += [node for name in new for node in self.definitions.get(name, ())]
        return names


class _UsedCode:
    """A collector of the top-level statements that some callables depend on.

    Attributes:
        statements: Every statement that was reached.
        entry_statements: The statements that define the callables themselves.
        definitions: For each name or side effect that was reached, its name and its statements.
        imported: The name and the target of each import that was used.
    """

    def __init__(self) -> None:
        self.statements: set[ast.stmt] = set()
        self.entry_statements: set[ast.stmt] = set()
        self.definitions: dict[object, tuple[str, list[ast.stmt]]] = {}
        self.imported: set[tuple[str, DottedName]] = set()
        self._modules: dict[Path, _Module] = {}
        self._seen: set[tuple[Path, DottedName]] = set()

    def add_callable(self, value: Any) -> None:
        """Add the definition of a function, class or callable object, and all that it uses."""
        target = inspect.unwrap(value)
        has_source = inspect.isfunction(target) or inspect.isclass(target)
        owner = getattr(target, "__self__", target)
        definition = owner if has_source or inspect.isclass(owner) else type(owner)
        if path := _task_file(_namespace_of(definition)):
            module, name = self._module(path), definition.__qualname__.partition(".")[0]
            if name in module.definitions:
                self._add_name(module, (name,))
            if has_source and name == definition.__qualname__:
                nodes = _statements_of(module, definition)
                self.entry_statements.update(nodes)
                for node in nodes:
                    self._add_statement(module, node)
                if value is target or getattr(nodes[0] if nodes else None, "decorator_list", None):
                    return
        elif has_source and "<" not in definition.__qualname__:  # A library's own function.
            return
        # A closure or an object also depends on the statement that created it.
        for namespace, name in module_variables_of(value):
            if (path := _task_file(namespace)) and name in self._module(path).definitions:
                self._add_name(self._module(path), (name,))

    def add_side_effects(self) -> None:
        """Add the statements that modify a used variable, such as `TABLE.update(...)`.

        A decorator such as `@register` may do so too.
        """
        count = -1
        while count != len(self.statements):
            count = len(self.statements)
            for module in list(self._modules.values()):
                variables = {
                    name
                    for name, nodes in module.definitions.items()
                    if (module.file.path, name) in self.definitions
                    and not isinstance(nodes[0], _DEFINITIONS)
                }
                for node in module.body:
                    if variables & module.names_reached_from(_side_effects(node)):
                        self.definitions[node] = ("", [node])
                        self._add_statement(module, node)

    def data_files(self) -> set[Path]:
        """Return the data files that the code names, such as a table of aliases beside it.

        There are none if the code also writes files: its own output would change at every run.
        """
        nodes = [node for statement in self.statements for node in ast.walk(statement)]
        if _WRITING & {getattr(node, "attr", None) for node in nodes}:
            return set()
        words = {node.value for node in nodes if isinstance(node, ast.Constant)}
        names = [word for word in words if isinstance(word, str) and _DATA_FILE.fullmatch(word)]
        folders = {Path.cwd(), *(path.parent for path in self._modules)}
        return {
            (folder / name).resolve()
            for folder in folders
            for name in names
            if (folder / name).is_file()
        }

    def _module(self, path: Path) -> _Module:
        if path not in self._modules:
            self._modules[path] = _Module(path)
        return self._modules[path]

    def _add_name(self, module: _Module, dotted: DottedName) -> None:
        """Add whatever defines or imports a name. An empty `dotted` means the whole module."""
        if (module.file.path, dotted) in self._seen:
            return
        self._seen.add((module.file.path, dotted))
        if not dotted or dotted[0] in _DYNAMIC_LOOKUPS:
            for name in [*module.definitions, *(imported.name for imported in module.imports)]:
                self._add_name(module, (name,))
            return
        if nodes := module.definitions.get(dotted[0]):
            self.definitions[module.file.path, dotted[0]] = (dotted[0], nodes)
            for node in nodes:
                self._add_statement(module, node)
        self._follow_imports(module, module.imports, dotted)

    def _add_statement(self, module: _Module, node: ast.stmt) -> None:
        """Add a statement, and every name and file that it uses."""
        if node in self.statements:
            return
        self.statements.add(node)
        inner_imports = list(imports_in(node))
        for dotted in _free_names(node):
            self._add_name(module, dotted)
            self._follow_imports(module, inner_imports, dotted)
        for path, _ in module.file.loaded_by_name(node):
            self._add_name(self._module(path), ())

    def _follow_imports(self, module: _Module, imports: list[Import], dotted: DottedName) -> None:
        """If one of `imports` binds `dotted`, add its definition from the task's other files."""
        for imported in imports:
            if imported.name == "*":
                target = imported.target + dotted
            elif imported.name == dotted[0]:
                target = imported.target + dotted[1:]
                self.imported.add((imported.name, imported.target))
            else:
                continue
            for path, depth in module.file.resolve(target, imported.level):
                self._add_name(self._module(path), target[depth:])


def _namespace_of(definition: Any) -> Mapping[str, Any]:
    """Return the globals of a function or class.

    They are read from a function where possible, as lm-eval may have replaced the module in
    `sys.modules`.
    """
    members = vars(definition).values() if inspect.isclass(definition) else [definition]
    for member in members:
        namespace: Mapping[str, Any] = getattr(member, "__globals__", {})
        if namespace and (member is definition or namespace["__name__"] == definition.__module__):
            return namespace
    return getattr(sys.modules.get(definition.__module__), "__dict__", {})


def _task_file(namespace: Mapping[str, Any]) -> Path | None:
    """Return the file of a module's namespace, or None if the module is a library's."""
    file = namespace.get("__file__")
    # lm-eval marks the modules that it loads from beside a YAML with `__mtime__`.
    if isinstance(file, str) and ("__mtime__" in namespace or is_task_code(Path(file))):
        return Path(file).resolve()
    return None


def _statements_of(module: _Module, definition: Any) -> list[ast.stmt]:
    """Return the top-level statements that are the source of a function, lambda or class."""
    if definition.__name__ == "<lambda>":
        line = definition.__code__.co_firstlineno
        return [node for node in module.body if node.lineno <= line <= (node.end_lineno or 0)]
    nodes = module.definitions.get(definition.__name__, [])
    nodes = [node for node in nodes if isinstance(node, _DEFINITIONS)]
    return nodes[-1:]


def _side_effects(node: ast.stmt) -> list[ast.AST]:
    """Return the parts of a top-level statement that may modify a variable without rebinding it."""
    if isinstance(node, _DEFINITIONS):
        return list(node.decorator_list)
    if isinstance(node, ast.Assign | ast.AnnAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        return [target for target in targets if isinstance(target, ast.Subscript | ast.Attribute)]
    return [] if "sys.path" in ast.unparse(node) else [node]


def _bound_names(node: ast.AST) -> set[str]:
    """Return the names that a node assigns or defines in its enclosing scope, except by import."""
    if isinstance(node, _DEFINITIONS):
        return {node.name}
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Store) else set()
    if isinstance(node, (ast.Lambda, *_COMPREHENSIONS)):
        return set()
    return {name for child in ast.iter_child_nodes(node) for name in _bound_names(child)}


def _free_names(node: ast.AST) -> set[DottedName]:
    """Return the names that a node reads from the module's scope or from an import."""
    attributes: DottedName = ()
    while isinstance(node, ast.Attribute):
        attributes = (node.attr, *attributes)
        node = node.value
    if isinstance(node, ast.Name):
        return {(node.id, *attributes)} if isinstance(node.ctx, ast.Load) else set()
    inside: list[ast.AST] = []
    local: set[str] = set()
    if isinstance(node, (*_FUNCTIONS, ast.Lambda)):
        inside = list(node.body) if isinstance(node.body, list) else [node.body]
        local = {arg.arg for arg in ast.walk(node.args) if isinstance(arg, ast.arg)}
        local |= {name for child in inside for name in _bound_names(child)}
        for child in ast.walk(node):
            if isinstance(child, ast.Global):
                local -= set(child.names)
    elif isinstance(node, _COMPREHENSIONS):
        inside = list(ast.iter_child_nodes(node))
        local = {name for loop in node.generators for name in _bound_names(loop.target)}
    names = set()
    for child in ast.iter_child_nodes(node):
        hidden = local if child in inside else set()
        names |= {dotted for dotted in _free_names(child) if dotted[0] not in hidden}
    return names


def _as_json(node: object) -> object:
    """Convert a syntax tree to JSON, without docstrings. `ast.dump` varies by Python version."""
    if isinstance(node, list):
        return [_as_json(item) for item in node if not _is_docstring(item)]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.AST):
        fields = {name: _as_json(value) for name, value in ast.iter_fields(node) if value}
        return [type(node).__name__, fields]
    return node


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
