"""Measure which few-shot examples help a model, and use them from the stock `lm_eval` command."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lm_eval_icl_select.commands.compare import compare
    from lm_eval_icl_select.commands.demo import demo
    from lm_eval_icl_select.commands.estimate import estimate
    from lm_eval_icl_select.commands.export import export
    from lm_eval_icl_select.commands.init import init
    from lm_eval_icl_select.commands.report import report
    from lm_eval_icl_select.commands.score import score
    from lm_eval_icl_select.commands.study import study
    from lm_eval_icl_select.core.shell import ModelSpec
    from lm_eval_icl_select.core.specs import (
        CompareSpec,
        ExportSpec,
        InitSpec,
        ReportSpec,
        ScoreSpec,
        StudySpec,
    )
    from lm_eval_icl_select.errors import IclSelectError
    from lm_eval_icl_select.harness.registration import register
    from lm_eval_icl_select.storage.score_file import read_scores

__all__ = [
    "CompareSpec",
    "ExportSpec",
    "IclSelectError",
    "InitSpec",
    "ModelSpec",
    "ReportSpec",
    "ScoreSpec",
    "StudySpec",
    "compare",
    "demo",
    "estimate",
    "export",
    "init",
    "read_scores",
    "register",
    "report",
    "score",
    "study",
]

# Loaded on first use, because every lm-eval process imports this package.
_MODULES = {
    "CompareSpec": "core.specs",
    "ExportSpec": "core.specs",
    "IclSelectError": "errors",
    "InitSpec": "core.specs",
    "ModelSpec": "core.shell",
    "ReportSpec": "core.specs",
    "ScoreSpec": "core.specs",
    "StudySpec": "core.specs",
    "compare": "commands.compare",
    "demo": "commands.demo",
    "estimate": "commands.estimate",
    "export": "commands.export",
    "init": "commands.init",
    "read_scores": "storage.score_file",
    "register": "harness.registration",
    "report": "commands.report",
    "score": "commands.score",
    "study": "commands.study",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _MODULES[name].startswith("commands.") and name != "report":
        # Under an lm-eval that we do not support, their imports would fail with no explanation.
        import_module(f"{__name__}.harness.registration").register()
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
