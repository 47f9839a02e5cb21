"""Resolution of a Python file's imports to the other files of a task, without running them."""

from __future__ import annotations

import ast
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from lm_eval_icl_select._util.folders import BUILT_IN_TASKS

_LIBRARY_FOLDERS = (
    *(Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "platstdlib")),
    BUILT_IN_TASKS.parent,
    Path(__file__).resolve().parents[1],
)
_IMPORT_FUNCTIONS = ("import_module", "__import__")


def is_task_code(path: Path) -> bool:
    """Return True for a user's file or a built-in task's file, and False for a library's."""
    path = path.resolve()
    if BUILT_IN_TASKS in path.parent.parents:
        return True
    is_installed = {"site-packages", "dist-packages"} & set(path.parts)
    return not (is_installed or any(map(path.is_relative_to, _LIBRARY_FOLDERS)))


class Import(NamedTuple):
    """One name that an import statement binds."""

    name: str
    """The bound name, or `*` for a star import."""
    target: tuple[str, ...]
    """The dotted path that the name refers to."""
    level: int = 0
    """The number of leading dots of a relative import."""


class ImportedFile(NamedTuple):
    """A file of the task that another file imports."""

    path: Path
    import_folder: Path | None
    """The `sys.path` entry that finds it. None if it is imported relatively or by file name."""


def module_variables_of(value: object) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield the module namespace and the name of each global variable that is bound to `value`."""
    for module in list(sys.modules.values()):
        if type(module) is ModuleType:  # Reading a lazy module's variables may import it.
            for name, bound in list(vars(module).items()):
                if bound is value:
                    yield vars(module), name


def import_folder_of(file: Path, depth: int) -> Path:
    """Return the `sys.path` entry for a module's file, whose dotted name has `depth` parts."""
    return file.parents[depth if file.name == "__init__.py" else depth - 1]


def imports_in(node: ast.AST) -> Iterator[Import]:
    """Yield the imports under a node, including those inside functions."""
    for child in ast.walk(node):
        if isinstance(child, ast.Import):
            for alias in child.names:
                parts = tuple(alias.name.split("."))
                yield Import(alias.asname, parts) if alias.asname else Import(parts[0], parts[:1])
        elif isinstance(child, ast.ImportFrom):
            module = tuple(child.module.split(".")) if child.module else ()
            for alias in child.names:
                target = module if alias.name == "*" else (*module, alias.name)
                yield Import(alias.asname or alias.name, target, child.level)


def strings_in(node: ast.AST) -> list[str]:
    """Return the string literals under a node, in source order."""
    literals = [child for child in ast.walk(node) if isinstance(child, ast.Constant)]
    literals.sort(key=lambda literal: (literal.lineno, literal.col_offset))
    return [literal.value for literal in literals if isinstance(literal.value, str)]


def _called_name(call: ast.Call) -> str:
    """Return `f` for both `f()` and `module.f()`."""
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


class SourceFile:
    """A parsed Python file, without its `__main__` block, that can resolve its own imports."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        try:
            self.tree = ast.parse(self.path.read_bytes())
        except (OSError, SyntaxError, ValueError):  # Importing it fails too, with a better message.
            self.tree = ast.Module([], [])
        self.tree.body = [node for node in self.tree.body if not _is_main_block(node)]

    def resolve(self, target: tuple[str, ...], level: int = 0) -> list[tuple[Path, int]]:
        """Return the task's files along a dotted path, each with its depth in that path."""
        if level:
            location, start = self.path.joinpath(*[".."] * level).resolve(), 0
        elif top_level := self._find_top_level(target[0]):
            location, start = top_level, 1
        else:
            return []
        files = []
        for depth in range(start, len(target) + 1):
            if depth > start:
                location = location / target[depth - 1]
            if (file := _module_file(location)) and is_task_code(file):
                files.append((file.resolve(), depth))
            if not location.is_dir():
                break
        return files

    def loaded_by_name(self, node: ast.AST) -> list[ImportedFile]:
        """Return the files that `node` loads dynamically, by a literal module name or file name."""
        files = []
        for call in ast.walk(node):
            if isinstance(call, ast.Call) and _called_name(call) in _IMPORT_FUNCTIONS:
                for name in strings_in(call)[:1]:
                    files += self._files_along(tuple(name.split(".")), 0)
        names = [name for name in strings_in(node) if name.endswith(".py")]
        folders = [self.path.parent, *(self.path.parent / name for name in strings_in(node))]
        paths = [folder / name for name in names for folder in folders]
        return files + [ImportedFile(path.resolve(), None) for path in paths if _is_file(path)]

    def imported_files(self) -> list[ImportedFile]:
        """Return every file of the task that this file may import."""
        targets = [(imported.target, imported.level) for imported in imports_in(self.tree)]
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Import):  # `import a.b` binds `a`, and also runs `a.b`.
                targets += [(tuple(alias.name.split(".")), 0) for alias in node.names]
        files = [file for target, level in targets for file in self._files_along(target, level)]
        return list(dict.fromkeys([*files, *self.loaded_by_name(self.tree)]))

    @cached_property
    def added_folders(self) -> list[Path]:
        """The folders that this file may add to `sys.path`, inferred without running it."""
        nodes = list(ast.walk(self.tree))
        assigned = {
            ast.unparse(node.targets[0]): strings_in(node.value)
            for node in nodes
            if isinstance(node, ast.Assign)
        }
        folders = []
        for node in nodes:
            if isinstance(node, ast.Call) and ast.unparse(node.func).startswith("sys.path."):
                variables = [child.id for child in ast.walk(node) if isinstance(child, ast.Name)]
                names = [name for variable in variables for name in assigned.get(variable, ())]
                names += strings_in(node)
                folders += [parent.joinpath(*names) for parent in list(self.path.parents)[:3]]
        return [folder.resolve() for folder in folders]

    def _files_along(self, target: tuple[str, ...], level: int) -> list[ImportedFile]:
        return [
            ImportedFile(path, None if level else import_folder_of(path, depth))
            for path, depth in self.resolve(target, level)
        ]

    def _find_top_level(self, name: str) -> Path | None:
        """Return the path of a top-level module or package, without a suffix."""
        if not name or name in sys.stdlib_module_names:
            return None
        # The folders above this file are guesses, which must not hide an installed package.
        for folder in self.added_folders:
            if folder.is_relative_to(self.path.parent) and _module_file(folder / name):
                return folder / name
        try:
            spec = importlib.util.find_spec(name)
        except (ImportError, ValueError):
            spec = None
        if spec and spec.submodule_search_locations:
            return Path(next(iter(spec.submodule_search_locations)))
        if spec and spec.origin:
            return Path(spec.origin).with_suffix("")
        candidates = (folder / name for folder in (self.path.parent, *self.added_folders))
        return next((path for path in candidates if _module_file(path) or path.is_dir()), None)


def _is_main_block(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"


def _module_file(location: Path) -> Path | None:
    """Return `location/__init__.py` or `location.py`, whichever exists first."""
    candidates = (location / "__init__.py", location.parent / f"{location.name}.py")
    return next(filter(_is_file, candidates), None)


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # A string literal may be too long for a file name.
        return False
