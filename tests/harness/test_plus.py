"""`TASK+selector`: names, groups, and every kind of task against the plain harness."""

import pytest

from lm_eval_icl_select import ExportSpec, ScoreSpec, estimate, export, score
from lm_eval_icl_select.errors import ScoresError, UsageError
from lm_eval_icl_select.harness.loading import load_tasks, task_manager
from lm_eval_icl_select.selectors import SELECTORS
from tests.support.models import BiasedLM, in_memory, tiny_model
from tests.support.plain import GENERATING, WritingLM, requests_of

FUNCTIONS = """
from functools import partial
def text(doc): return f"Note: {doc['text']}\\nKind:"
def gold(doc): return doc["label"]
def ending(doc): return "all day"
def contexts(doc): return [f"{doc['text']} was {word}" for word in ("calm", "rough")]
def shout(rows, mark): return rows.map(lambda row: {"text": row["text"].upper() + mark})
process = partial(shout, mark="!")
def solved(rows): return rows.map(lambda row: {"why": "as " + row["text"][-3:]})
"""
SAMPLES = [{"ask": f"hand {number} {{x}}", "say": f"it's {number}"} for number in range(14)]
KINDS = {
    "choices": {},
    "functions": {
        "doc_to_text": "!utils.text",
        "doc_to_target": "!utils.gold",
        "process_docs": "!utils.process",
    },
    "own choices": {
        "doc_to_choice": "{{[text[:9], 'no \"x\"']}}",
        "metric_list": [{"metric": "acc_norm"}],
    },
    "mutual information": {"metric_list": [{"metric": "acc_mutual_info"}, {"metric": "acc"}]},
    "several right choices": {"doc_to_target": "{{[label, 0]}}"},
    "a context for each choice": {
        "doc_to_text": "!utils.gold",
        "doc_to_target": "!utils.ending",
        "doc_to_choice": "!utils.contexts",
    },
    "loglikelihood": {
        "output_type": "loglikelihood",
        "doc_to_choice": None,
        "doc_to_target": " {{['calm', 'rough'][label]}}",
        "metric_list": None,
    },
    "generation": {**GENERATING, "gen_prefix": "It is", "description": "Judge the sea.\n"},
    "numbers as answers": {**GENERATING, "doc_to_target": "label", "repeats": 2},
    "few-shot-only templates": {
        "fewshot_split": "train",
        "fewshot_config": {
            "process_docs": "!utils.solved",
            "doc_to_text": "Note: {{text}} ({{why}})",
        },
    },
    "written samples": {
        **GENERATING,
        "fewshot_config": {
            "samples": SAMPLES,
            "doc_to_text": "Q {{ask}}",
            "doc_to_target": "{{say}}",
        },
    },
    "pinned to zero shots": {"num_fewshot": 0},
}


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_scored_and_gives_what_plain_lm_eval_gives_with_those_examples(plain, kind):
    plain.rows["test"] = plain.rows["test"][:4]
    plain.save(FUNCTIONS, **KINDS[kind])
    lm = in_memory(tiny_model())
    chat = {"apply_chat_template": True, "system_instruction": "Be brief."}
    for flags in ({}, chat):
        spec = plain.spec("mine+search", dev=4, subsets=3, dir=f"runs{len(flags)}", **flags)
        (stored,) = score(lm, spec)
        exported = export(ExportSpec(spec, output_path=f"out{len(flags)}"))
        ours = plain.run(lm, ["mine+search"], {"icl_dir": spec.dir}, **flags)
        stock = plain.run(lm, exported.tasks, folder=exported.files[0].parent, **flags)

        assert (
            ours["configs"]["mine+search"]["icl_select"]["example_ids"] == stored.scores.ordered_set
        )
        assert ours["n-shot"] == {"mine+search": 4}
        assert requests_of(ours, "mine+search") == requests_of(stock, "mine_search_export")
        figures = [
            {key: value for key, value in out["results"][name].items() if "," in key}
            for out, name in ((ours, "mine+search"), (stock, "mine_search_export"))
        ]
        assert figures[0] == figures[1] != {}

    zero = plain.run(lm, ["mine", "mine+search"], num_fewshot=0)
    assert requests_of(zero, "mine+search") == requests_of(zero, "mine")


@pytest.mark.parametrize("selector", SELECTORS)
def test_every_selector_works_on_a_template_that_is_a_function(plain, selector):
    plain.save(FUNCTIONS, doc_to_text="!utils.text")
    scores = plain.score(BiasedLM(), f"mine+{selector}").scores
    selected = plain.evaluate(BiasedLM(), f"mine+{selector}").record["example_ids"]
    expected = scores.examples if selector == "random" else scores.selected
    assert set(selected) <= {example.id for example in expected}


@pytest.mark.parametrize(
    "selector", ["influence", "datamodel", "best_set", "one_shot", "perplexity", "similarity"]
)
def test_these_selectors_work_on_generation(plain, selector):
    plain.save(**GENERATING)
    assert plain.score(WritingLM(), f"mine+{selector}").scores.made.scored >= 10


def test_scoring_asks_what_evaluation_would_in_multi_turn_chat(plain):
    plain.rows["test"] = plain.rows["test"][:1]
    plain.save(description="About {{text[:2]}}.\n")
    lm, asked = in_memory(tiny_model()), []
    lm.cache_hook.add_partial = lambda kind, request, answer: asked.append(request[0])
    flags = {"apply_chat_template": True, "system_instruction": "Be brief."}
    plain.score(lm, "mine+best_set", subsets=2, **flags)
    (context,) = plain.evaluate(lm, "mine+best_set", {"icl_order": "ranked"}, **flags).contexts
    prefix = context.rpartition("<user>")[0].replace("About te.", "About tr.")
    assert prefix.count("<assistant>") == 4
    assert any(sent.startswith(prefix) for sent in asked)


def test_a_group_keeps_its_aggregation_and_settings_beside_the_plain_one(plain):
    plain.write("other", {**plain.config, "task": "other", "doc_to_choice": ["rough", "calm"]})
    inline = {key: value for key, value in plain.config.items() if value} | {"task": "inline"}
    aggregate = [{"metric": "acc", "aggregation": "mean", "weight_by_size": True}]
    members = [
        "mine",
        {"group": "inner", "task": [{"task": "other", "description": "Hi. "}, inline]},
    ]
    plain.write("all", {"group": "all", "task": members, "aggregate_metric_list": aggregate})
    lm = BiasedLM()
    with pytest.raises(ScoresError, match=r"--include_path \S+ --tasks all\+influence"):
        plain.run(lm, ["all+influence"])

    written = score(lm, plain.spec("all,all+influence"))
    output = plain.run(lm, ["all", "all+influence"])
    names = [stored.scores.task for stored in written]
    assert names == ["mine+influence", "other+influence", "all::inner::inline+influence"]
    each = [output["results"][name]["acc,none"] for name in names]
    assert output["groups"]["all+influence"]["acc,none"] == pytest.approx(sum(each) / 3)
    assert output["n-shot"]["mine"] == 0
    assert requests_of(output, "other+influence")[0][0][0].startswith("Hi. Note: train")

    exported = export(ExportSpec(plain.spec("all+influence")))
    stock = plain.run(lm, exported.tasks, folder="icl_export")
    assert stock["groups"]["all_influence_export"]["acc,none"] == pytest.approx(sum(each) / 3)


def test_globs_tags_and_paths_take_a_selector(plain):
    plain.save(tag="ours")
    manager = task_manager(plain.tasks)
    assert manager.match_tasks(["mi*+one_shot*"]) == ["mine+one_shot", "mine+one_shot_neg"]
    assert not any("+" in name for name in manager.match_tasks(["*"]))
    for name in ("ours+random", f"{plain.tasks / 'mine.yaml'}+random"):
        assert list(manager.load(manager.match_tasks([name]))["tasks"]) == ["mine+random"]
    tasks = load_tasks(ScoreSpec(["mine"], ["search", "random"], include_path=plain.tasks))
    assert [task.name for task in tasks] == ["mine+search", "mine+random"]


def test_lm_evals_own_tasks_run_and_export(plain, hub):
    lm, names = in_memory(tiny_model(max_position_embeddings=2048)), ["mnli+cbs_maxig", "cb+search"]
    spec = ScoreSpec(names, num_fewshot=2, pool=6, dev=4, subsets=2)
    score(lm, spec)
    exported = export(ExportSpec(spec))
    assert "lm_eval.tasks.glue.mnli.utils.doc_to_text" in exported.files[0].read_text()
    assert len(exported.files) == 2


@pytest.mark.parametrize(
    ("task", "changes", "message"),
    [
        ("mine", {}, r"no selector.*mine\+search"),
        ("mine+serch", {}, "Did you mean search"),
        ("sst2_random+search", {}, "Use sst2_search"),
        ("mine+search", {"class": "!utils.text"}, "class of its own.*YAML alone"),
        ("mine+search", {"output_type": "loglikelihood_rolling"}, "no prompt"),
        ("mine+cbs_maxig", GENERATING, "its rows have no choices. search, influence"),
        ("mine+cbs_maxig", KINDS["a context for each choice"], "maxig and search work"),
        ("mine+search", {"unsafe_code": True}, "--confirm_run_unsafe_code"),
    ],
)
def test_what_cannot_work_says_what_will_before_the_model_is_asked(plain, task, changes, message):
    plain.save(FUNCTIONS, **changes)
    lm = WritingLM()
    for command in (score, estimate):
        with pytest.raises(UsageError, match=message):
            command(lm, plain.spec(task))
    assert lm.calls == []


def test_unsafe_code_runs_once_it_is_confirmed_in_each_command(plain):
    plain.save(unsafe_code=True)
    done = plain.compare(BiasedLM(), "mine+influence", {"confirm_run_unsafe_code": True})
    assert (done.failures, len(done.leaderboard.rows)) == ([], 2)
    with pytest.raises(ValueError, match="confirm_run_unsafe_code"):
        plain.evaluate(BiasedLM(), "mine+influence")


def test_a_generating_prompt_leaves_room_for_its_answer(plain):
    plain.save(**{**GENERATING, "generation_kwargs": {"until": ["\n"], "max_gen_toks": 4060}})
    with pytest.raises(Exception, match="largest number that does is 3"):
        plain.score(WritingLM(), "mine+influence")


def test_a_task_with_a_sampler_of_its_own_is_refused(plain):
    functions = """
from lm_eval.api.samplers import ContextSampler
class Latest(ContextSampler):
    def sample(self, n, **_): return self.df[-n:]
"""
    plain.save(functions, fewshot_config={"sampler": "!utils.Latest"})
    with pytest.raises(UsageError, match="sampler of its own, Latest"):
        plain.run(BiasedLM(), ["mine+random"])
    plain.save(fewshot_config={"sampler": "first_n"})
    assert plain.evaluate(BiasedLM(), "mine+random").n_shot == 5
