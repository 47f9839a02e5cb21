"""Loading any of lm-eval's backends, with defaults that suit scoring.

This file sets `_rank` and `_world_size`, private names of lm-eval.
"""

from __future__ import annotations

import copy
import sys
from dataclasses import replace
from typing import TypeAlias

from lm_eval.api.model import LM, CachingLM
from lm_eval.api.registry import model_registry

from lm_eval_icl_select._util import redaction
from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.backends.failures import as_model_error
from lm_eval_icl_select.backends.info import backend_info
from lm_eval_icl_select.backends.registry import register_shared_backend
from lm_eval_icl_select.core.shell import ModelSpec
from lm_eval_icl_select.errors import UsageError

Model: TypeAlias = LM | ModelSpec
"""A model as the commands take it: already loaded, or to be loaded."""

_INFERENCE_ENGINES = ("vllm", "sglang")
_LOCAL_SERVERS = ("local-completions", "local-chat-completions")
# The waits between eight tries add up to half a minute, which outlasts a quick restart.
_MAX_RETRIES = 8
_NUM_CONCURRENT = 16
_HUGGING_FACE = ("hf", "hf-auto", "huggingface", "hf-shared")
# The devices other than CUDA's that `hf` knows. All but mps need an index.
_OTHER_ACCELERATORS = ("mps", "xpu:", "npu:", "hpu:")


def with_defaults(spec: ModelSpec) -> ModelSpec:
    """Return the spec with defaults for what the user left out.

    `hf` gets the best device present, and float32 if that is a CPU. Other backends get a batch
    size or a concurrency that keeps them busy.
    """
    _check_arguments(spec)
    if spec.model in _LOCAL_SERVERS:
        defaults = {"num_concurrent": _NUM_CONCURRENT, "max_retries": _MAX_RETRIES}
        return replace(spec, model_args={**defaults, **spec.model_args})
    if spec.model in _INFERENCE_ENGINES and "batch_size" not in spec.model_args:
        return replace(spec, batch_size=spec.batch_size or "auto")
    if spec.model not in _HUGGING_FACE:
        return spec
    import torch

    if "pretrained" not in spec.model_args:
        raise UsageError("Name the model, as in --model_args pretrained=gpt2.")
    if "device_map" in spec.model_args and torch.cuda.is_available():
        # Without this, lm-eval drops the map.
        spec = replace(spec, model_args={"parallelize": True, **spec.model_args})
    device = spec.device or spec.model_args.get("device")
    if device is None and not torch.cuda.is_available():
        if torch.backends.mps.is_available():
            return replace(spec, device="mps")
        if torch.xpu.is_available():
            return replace(spec, device="xpu:0")
    has_accelerator = torch.cuda.is_available() or str(device).startswith(_OTHER_ACCELERATORS)
    on_cpu = device == "cpu" or not has_accelerator
    if on_cpu and "dtype" not in spec.model_args:
        logger.info("Loading in float32: 16-bit types are slow on most CPUs. Set dtype to change.")
        return replace(spec, model_args={**spec.model_args, "dtype": "float32"})
    return spec


def load_model(model: LM | ModelSpec) -> LM:
    """Return the backend to score with, loading it if necessary. `hf` becomes `hf-shared`."""
    if not isinstance(model, ModelSpec):
        # Bypass `--use_cache`, whose keys leave out which model answered.
        return _with_shared_prefixes(model.lm if isinstance(model, CachingLM) else model)
    register_shared_backend()
    _check_arguments(model)
    if model.model not in model_registry:
        raise UsageError(
            f"Unknown --model {redaction.without_url_credentials(model.model)!r}. Name a backend, "
            "such as hf, vllm or local-completions, and give the model as --model_args "
            "pretrained=NAME."
        )
    # As in lm_eval, `hf` takes "cuda" to mean a GPU if there is one.
    defaults = {"device": "cuda:0", "batch_size": "auto"} if model.model in _HUGGING_FACE else {}
    flags = {"device": model.device, "batch_size": model.batch_size}
    arguments = defaults | {name: value for name, value in flags.items() if value is not None}
    with as_model_error("Cannot load the model", "Check --model_args.", model.model_args):
        backend = model_registry.get(model.model)
        return _with_shared_prefixes(backend.create_from_arg_obj({**arguments, **model.model_args}))


def _check_arguments(spec: ModelSpec) -> None:
    """Raise for mistyped arguments. The messages quote no value, because it may hold a key."""
    fix = "Write --model_args as name=value pairs with a comma between them."
    if not all(map(redaction.is_argument_name, spec.model_args)):
        raise UsageError(f"A name in --model_args cannot be that of an argument. {fix}")
    flags = {"device": spec.device, "batch_size": spec.batch_size}
    for name, value in (*spec.model_args.items(), *flags.items()):
        if redaction.runs_into_another_argument(name, value):
            raise UsageError(f"The value of `{name}` runs into another argument. {fix}")
    url = str(spec.model_args.get("base_url", "http://"))
    if spec.model in _LOCAL_SERVERS and not url.strip().lower().startswith(("http://", "https://")):
        raise UsageError("Start base_url with http:// or https:// in --model_args.")


def check_replicable(spec: ModelSpec) -> None:
    """Refuse a model that several processes cannot each have a copy of."""
    if "tp_plan" in spec.model_args:
        raise UsageError(
            "tp_plan makes all processes one model, and here each runs a model of its own. "
            "For a model that needs several GPUs, set parallelize=True instead."
        )
    if spec.model in _INFERENCE_ENGINES:
        raise UsageError(
            f"{spec.model} spreads itself over the GPUs. Start one process, and set its parallel "
            "sizes in --model_args."
        )


def seed_sampling(seed: int) -> None:
    """Seed torch, so that sampled answers do not depend on what this process did before."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def single_process_copy(lm: LM) -> LM:
    """Return a backend whose world size is 1, so that lm-eval gives it every row."""
    if lm.world_size == 1:
        return lm
    copied = copy.copy(lm)
    copied._rank, copied._world_size = 0, 1
    return copied


def _with_shared_prefixes(lm: LM) -> LM:
    if not backend_info(lm).is_hugging_face:
        return lm
    from lm_eval_icl_select.engine import subclasses
    from lm_eval_icl_select.engine.backend import NOT_SHARING, SharedPrefixLM

    if isinstance(lm, SharedPrefixLM):
        return lm
    if reason := subclasses.why_unsupported(lm):
        logger.warning(NOT_SHARING, reason)
        return lm
    return SharedPrefixLM.from_hflm(lm)
