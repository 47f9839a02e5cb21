"""The copy of a task's own code that an exported YAML needs: modules, imports and data files.

The copies keep their layout under one folder, so that paths relative to `__file__` still work. This
file uses a private module of lm-eval, which tests/harness/test_lm_eval_contract.py pins.
"""

from __future__ import annotations

import ast
import inspect
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lm_eval.tasks._yaml_loader import _import_func_in_yml

from lm_eval_icl_select._util.folders import BUILT_IN_TASKS
from lm_eval_icl_select._util.yaml_text import Function
from lm_eval_icl_select.exporting.check import may_hold_secret
from lm_eval_icl_select.task_code.imports import (
    SourceFile,
    import_folder_of,
    is_task_code,
    module_variables_of,
    strings_in,
)

_RELATIVE_PATH = re.compile(r"(?!/)[\w*./ +-]{1,200}")
_LOADER = '''"""Loads the task's functions from the copies of its own files."""

import importlib
import importlib.util
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent / {folder!r}
sys.path[:0] = [str(ROOT / folder) for folder in {import_folders!r}]


def load(file):
    name = str((ROOT / file).with_suffix(""))
    spec = importlib.util.spec_from_file_location(name, ROOT / file)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


'''


class CodeCopy:
    """The user's code for one exported YAML, and a generated module that loads it.

    It is falsy if the YAML needs none of the user's code.

    Args:
        name: The name of the exported task.
        yaml_folder: The folder of the original YAML, if there is one.
    """

    def __init__(self, name: str, yaml_folder: Path | None) -> None:
        self.folder = f"{name}_files"
        self._loader = f"{name}_functions"
        self._yaml_folder = yaml_folder
        self._modules: list[Path | str] = []
        """The modules that the YAML names, each as a path or a name, as lm-eval loads it."""
        self._functions: dict[str, tuple[int, str]] = {}
        self._sources: dict[Path, SourceFile] = {}
        self._import_folders: list[Path] = []
        self._data: set[Path] = set()

    def __bool__(self) -> bool:
        return bool(self._functions)

    def add_function(self, function: Any, yaml_reference: object) -> Function:
        """Add the files that `function` needs, and return its `!function` name in the export.

        `yaml_reference` is its unresolved `!function` value in the original YAML.
        """
        module, name = _locate(function, yaml_reference)
        if isinstance(module, Path) and module.is_relative_to(BUILT_IN_TASKS):
            parts = module.relative_to(BUILT_IN_TASKS).with_suffix("").parts
            return Function(".".join(["lm_eval", "tasks", *parts, name]))
        if isinstance(module, Path):
            self._add_source(module)
        elif not self._add_package(module):
            return Function(f"{module}.{name}")
        if module not in self._modules:
            self._modules.append(module)
        index = self._modules.index(module)
        self._functions[f"{name}_{index}"] = (index, name)
        return Function(f"{self._loader}.{name}_{index}")

    def add_data(self, relative_path: str) -> None:
        """Add a data file, by its path relative to `root`."""
        self._data.add(self.root / relative_path)

    @property
    def root(self) -> Path:
        """The common ancestor of all the original files, whose layout the copies keep."""
        parents = [path.parent for path in (*self._sources, *self._data)]
        return Path(os.path.commonpath([*parents, *self._import_folders]))

    @property
    def withheld(self) -> list[Path]:
        """The files that the code refers to, but that are not copied as they may hold secrets."""
        paths = sorted({*self._sources, *self._data})
        return [path for path in paths if may_hold_secret(self._relative(path))]

    def files(self) -> dict[str, bytes]:
        """Return the content of each file to write, by its path in the export."""
        if not self:
            return {}
        import_folders = [self._relative(folder) for folder in self._import_folders]
        lines = [_LOADER.format(folder=self.folder, import_folders=import_folders)]
        for index, module in enumerate(self._modules):
            if isinstance(module, Path):
                lines.append(f"module_{index} = load({self._relative(module)!r})\n")
            else:
                lines.append(f"module_{index} = importlib.import_module({module!r})\n")
        for alias, (index, name) in self._functions.items():
            lines.append(f"{alias} = module_{index}.{name}\n")
        copied = sorted({*self._sources, *self._data}.difference(self.withheld))
        copies = {f"{self.folder}/{self._relative(path)}": path.read_bytes() for path in copied}
        return {f"{self._loader}.py": "".join(lines).encode(), **copies}

    def _relative(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def _add_source(self, path: Path) -> None:
        """Add a Python file, its data files, and the local files that it imports."""
        if path in self._sources:
            return
        self._sources[path] = source = SourceFile(path)
        self._data.update(_data_files(source))
        for file, folder in source.imported_files():
            if folder is None:
                self._add_source(file)
            elif folder in source.added_folders or self._is_local(folder, path.parent):
                self._add_imported(file, folder)

    def _add_package(self, name: str) -> bool:
        """Add a module that the YAML imports by name. Return False if it is an installed one."""
        parts = name.split(".")
        names = [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
        files = [getattr(sys.modules.get(package), "__file__", None) for package in names]
        if not files[-1] or not is_task_code(path := Path(files[-1]).resolve()):
            return False
        import_folder = import_folder_of(path, len(parts))
        if not self._is_local(import_folder, None):
            return False
        for file in filter(None, files):
            self._add_imported(Path(file).resolve(), import_folder)
        return True

    def _add_imported(self, file: Path, import_folder: Path) -> None:
        if file.is_relative_to(BUILT_IN_TASKS):
            return
        if import_folder not in self._import_folders:
            self._import_folders.append(import_folder)
        self._add_source(file)

    def _is_local(self, import_folder: Path, importer_folder: Path | None) -> bool:
        """Return whether a folder is part of the task, and not, say, an editable install.

        It is if it is the working folder, or lies above or below the YAML's or importer's folder.
        """
        anchors = filter(None, [self._yaml_folder, importer_folder])
        return import_folder == Path.cwd().resolve() or any(
            import_folder.is_relative_to(anchor) or anchor.is_relative_to(import_folder)
            for anchor in anchors
        )


def _locate(function: Any, yaml_reference: object) -> tuple[Path | str, str]:
    """Return the module that lm-eval loaded a function from, and the function's name in it."""
    if isinstance(yaml_reference, str) and Path(yaml_reference).is_absolute():
        folder, dotted = Path(yaml_reference).parent, Path(yaml_reference).name
        referenced = _import_func_in_yml(dotted, folder)
        # A group may have overridden the function. lm-eval copies partials and callable objects,
        # so those are compared by type.
        is_copy = not inspect.isfunction(function) and type(referenced) is type(function)
        if referenced is function or is_copy:
            module, _, name = dotted.rpartition(".")
            file = (folder / f"{module.replace('.', '/')}.py").resolve()
            return (file if file.is_file() else module), name
    for namespace, name in module_variables_of(function):
        # lm-eval marks the modules that it loads from beside a YAML with `__mtime__`.
        if "__mtime__" in namespace:
            return Path(namespace["__file__"]).resolve(), name
    return function.__module__, function.__name__


def _data_files(source: SourceFile) -> Iterator[Path]:
    """Yield the files near a module that its string literals name.

    Files with computed names are found later, when the check of the export opens them.
    """
    code = ast.unparse(source.tree)
    if "__file__" not in code:
        return
    names = sorted(filter(_RELATIVE_PATH.fullmatch, {*strings_in(source.tree), *_globs(source)}))
    goes_up = re.search(r"\.parent\.parent|\.parents\[1|dirname\(\S*dirname\(", code)
    base_folders = set(list(source.path.parents)[: 2 if goes_up else 1])
    folders = set(base_folders)
    for _ in range(2):  # As in `HERE / "prompts" / "en" / "system.txt"`.
        paths = (Path(os.path.normpath(folder / name)) for folder in folders for name in names)
        folders = folders | {path for path in paths if path.is_dir()}
    for folder in folders:
        for name in names:
            has_suffix = Path(name).suffix[1:].isalnum()
            if "*" not in name:
                matches = [folder / name]
            elif has_suffix and not (folder in base_folders and name[0] == "*"):
                matches = list(folder.glob(re.sub(r"\*+", "*", name)))
            else:  # This glob would match files that have nothing to do with the task.
                continue
            paths = (Path(os.path.normpath(path)) for path in matches)
            yield from (path for path in paths if path.is_file() and path.suffix != ".py")


def _globs(source: SourceFile) -> Iterator[str]:
    """Yield each f-string as a glob, with a star in place of each field."""
    for node in ast.walk(source.tree):
        if isinstance(node, ast.JoinedStr):
            parts = (part.value if isinstance(part, ast.Constant) else "*" for part in node.values)
            yield "".join(map(str, parts))
