"""Measure which few-shot examples help a model, and use them from the stock `lm_eval` command."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lm_eval_icl_select.application.prompt import LoadedPrompt as LoadedPrompt
    from lm_eval_icl_select.application.prompt import load_prompt as load_prompt
    from lm_eval_icl_select.commands.clean import clean as clean
    from lm_eval_icl_select.commands.compare import compare as compare
    from lm_eval_icl_select.commands.demo import demo as demo
    from lm_eval_icl_select.commands.estimate import estimate as estimate
    from lm_eval_icl_select.commands.export import export as export
    from lm_eval_icl_select.commands.init import init as init
    from lm_eval_icl_select.commands.listing import list_runs as list_runs
    from lm_eval_icl_select.commands.report import report as report
    from lm_eval_icl_select.commands.score import score as score
    from lm_eval_icl_select.commands.study import study as study
    from lm_eval_icl_select.core.housekeeping_specs import CleanSpec as CleanSpec
    from lm_eval_icl_select.core.housekeeping_specs import ListSpec as ListSpec
    from lm_eval_icl_select.core.init_spec import InitSpec as InitSpec
    from lm_eval_icl_select.core.shell import ModelSpec as ModelSpec
    from lm_eval_icl_select.core.specs import CompareSpec as CompareSpec
    from lm_eval_icl_select.core.specs import ExportSpec as ExportSpec
    from lm_eval_icl_select.core.specs import ReportSpec as ReportSpec
    from lm_eval_icl_select.core.specs import ScoreSpec as ScoreSpec
    from lm_eval_icl_select.core.specs import StudySpec as StudySpec
    from lm_eval_icl_select.errors import IclSelectError as IclSelectError
    from lm_eval_icl_select.harness.registration import register as register
    from lm_eval_icl_select.storage.score_file import read_scores as read_scores

_COMMANDS = ("compare", "demo", "estimate", "export", "init", "report", "score", "study")
_SPECS = ("CompareSpec", "ExportSpec", "ReportSpec", "ScoreSpec", "StudySpec")
# Each name's module. They load on first use, because every lm-eval process imports this package.
_MODULES = {
    **{name: f"commands.{name}" for name in _COMMANDS},
    **dict.fromkeys(_SPECS, "core.specs"),
    **dict.fromkeys(("LoadedPrompt", "load_prompt"), "application.prompt"),
    **dict.fromkeys(("CleanSpec", "ListSpec"), "core.housekeeping_specs"),
    "clean": "commands.clean",
    "list_runs": "commands.listing",
    "IclSelectError": "errors",
    "InitSpec": "core.init_spec",
    "ModelSpec": "core.shell",
    "read_scores": "storage.score_file",
    "register": "harness.registration",
}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in _COMMANDS and name not in ("init", "report"):
        # Under an unsupported lm-eval, a command's imports would fail with no explanation.
        import_module(f"{__name__}.harness.registration").register()
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
