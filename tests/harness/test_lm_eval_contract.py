"""The private names of lm-eval that we rely on. A failure here says what an upgrade changed."""

import dataclasses
import inspect

import pytest
from lm_eval._cli.utils import MergeDictAction
from lm_eval.api.task import ConfigurableTask
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from lm_eval.tasks._factory import TaskFactory
from lm_eval.tasks._index import Entry, TaskIndex
from lm_eval.tasks._yaml_loader import _import_func_in_yml, load_yaml

from lm_eval_icl_select.backends.loading import single_process_copy
from lm_eval_icl_select.harness.loading import task_manager
from lm_eval_icl_select.harness.task import SelectionTask
from tests.support.models import ScriptedLM


@pytest.mark.parametrize(
    ("function", "parameters"),
    [
        (TaskManager._load_spec, ["self", "spec"]),
        (TaskFactory._load_full_config, ["self", "entry", "overrides"]),
        (TaskFactory._build_task, ["self", "entry", "overrides"]),
        (load_yaml, ["path", "resolve_func", "recursive", "_seen"]),
        (_import_func_in_yml, ["qual", "base_dir"]),
        (TaskFactory.__init__, ["self", "meta"]),
        (TaskIndex.build, ["paths", "resolve_includes"]),
        (HFLM._encode_pair, ["self", "context", "continuation"]),
        (HFLM._loglikelihood_tokens, ["self", "requests", "disable_tqdm", "override_bs"]),
        (HFLM._detect_batch_size, ["self", "requests", "pos"]),
        (HFLM._model_generate, ["self", "context", "max_length", "stop", "generation_kwargs"]),
        (HFLM._model_call, ["self", "inps", "attn_mask", "labels"]),
        (MergeDictAction.__call__, ["self", "parser", "namespace", "values", "option_string"]),
    ],
)
def test_signatures(function, parameters):
    assert list(inspect.signature(function).parameters) == parameters


OVERRIDES = {
    "__init__": "self data_dir cache_dir download_mode config",
    "aggregation": "self",
    "apply_filters": "self",
    "build_all_requests": (
        "self limit samples rank world_size cache_requests rewrite_requests_cache "
        "system_instruction apply_chat_template fewshot_as_multiturn chat_template tokenizer_name"
    ),
    "doc_to_choice": "self doc doc_to_choice",
    "doc_to_target": "self doc doc_to_target",
    "doc_to_text": "self doc doc_to_text",
    "download": "self dataset_kwargs kwargs",
    "dump_config": "self",
    "eval_docs": "self",
    "fewshot_context": (
        "self doc num_fewshot system_instruction apply_chat_template fewshot_as_multiturn "
        "chat_template gen_prefix"
    ),
    "fewshot_docs": "self",
    "higher_is_better": "self",
    "process_results": "self doc results",
    "resolve_field": "doc field",
    "set_config": "self key value update",
    "set_fewshot_seed": "self seed",
    "task_name": "self",
    "test_docs": "self",
}


def test_every_name_that_our_task_defines_is_a_pinned_override():
    defined = {name for name in vars(SelectionTask) if not name.startswith("_")}
    assert {"__init__", *defined} == {*OVERRIDES, "multiple_input"}
    for name, parameters in OVERRIDES.items():
        member = getattr(ConfigurableTask, name)
        signature = inspect.signature(getattr(member, "fget", member))
        assert " ".join(signature.parameters) == parameters, name


def test_our_task_adds_only_names_that_lm_eval_does_not_use(plain):
    plain.save()
    stock = task_manager(plain.tasks).load(["mine"])["tasks"]["mine"]
    ours = plain.load("mine+random").lm_eval_task
    assert set(vars(ours)) - set(vars(stock)) == {"few_shot", "evaluation"}
    assert {"multiple_input", "multiple_target", "fewshot_cfg", "features"} <= set(vars(stock))


def test_the_state_of_the_task_manager():
    names = [field.name for field in dataclasses.fields(Entry)]
    assert names == ["name", "kind", "yaml_path", "cfg", "tags"]
    manager = TaskManager.__new__(TaskManager)
    inspect.unwrap(TaskManager.__init__)(manager, include_defaults=False)
    assert {"_index", "_factory", "_all_tasks", "_all_subtasks", "_all_tags"} <= set(vars(manager))


def test_the_state_of_a_model_and_of_a_task(plain):
    lm = ScriptedLM()
    lm._rank, lm._world_size = 1, 2
    assert (single_process_copy(lm).rank, single_process_copy(lm).world_size, lm.world_size) == (
        0,
        1,
        2,
    )
    plain.save()
    assert [pipeline.name for pipeline in plain.load("mine+random").lm_eval_task._filters] == [
        "none"
    ]
