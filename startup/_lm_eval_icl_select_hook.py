"""Registers lm_eval_icl_select with lm-eval, if and when a program imports lm-eval.

Python runs `install` at the start of every process in the environment, so this file imports
nothing that is not loaded already, and never raises. ICL_SELECT_DISABLE=1 turns it off.
"""

import os
import sys

TYPE_CHECKING = False  # Not imported from `typing`, which would slow every start-up.
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

WATCHED = ("lm_eval.evaluator", "lm_eval.models", "lm_eval.tasks.manager")


class _Finder:
    """An import hook that wraps the loader of each module in `WATCHED` in a `_Loader`."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name not in WATCHED:
            return None
        # Only the finders after this one: an earlier one may be a hook that called us.
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                spec.loader = spec.loader and _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    """A wrapper of a module's real loader, which patches the module once it has run."""

    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        module.__loader__ = module.__spec__.loader = self._loader  # type: ignore[union-attr]
        self._loader.exec_module(module)
        try:
            from lm_eval_icl_select.harness.registration import extend

            extend(module)
        except Exception as error:  # A fault of ours must not stop lm-eval's own tasks.
            print(f"lm_eval_icl_select could not register itself: {error}", file=sys.stderr)


def install() -> None:
    """Put the import hook first on `sys.meta_path`, unless it is there or is disabled."""
    disabled = os.environ.get("ICL_SELECT_DISABLE", "") not in ("", "0")
    if not disabled and not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
