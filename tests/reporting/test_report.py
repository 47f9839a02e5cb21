import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from lm_eval_icl_select import ExportSpec, ModelSpec, ReportSpec, export, report
from lm_eval_icl_select.cli import main
from lm_eval_icl_select.core.specs import STUDIES
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.reporting.charts import ChartPoint, histogram, interval_chart, render
from lm_eval_icl_select.storage.flags_file import Flags, read_flags, write_flags
from tests.support.models import BiasedLM, ScriptedLM, in_memory, tiny_model
from tests.support.page import Page
from tests.support.plain import GENERATING, WritingLM
from tests.support.toy import LABELS

FORMATS = Path(__file__).parents[1] / "formats"


def page(**flags):
    written = report(ReportSpec(**flags))
    assert written.problems == []
    return Page(written.path)


def planted(toy, name="scripted"):
    texts = [row["text"] for row in toy.load().splits.draw(20, 0, 42, True).pool]
    effects = {**dict.fromkeys(texts[:4], 0.1), **dict.fromkeys(texts[4:8], -0.15)}
    return ScriptedLM(effects, name), texts[4:8]


def test_it_opens_with_the_best_selector_its_gain_and_the_prompt_that_was_evaluated(toy):
    lm, harmful = planted(toy)
    sizes = {"pool": 20, "dev": 20, "subsets": 150}
    done = toy.compare(lm, "toy_influence,toy_influence_neg", sizes, report=True)
    shown, best = Page(done.report), done.leaderboard.rows[0]
    low, high = (f"{100 * end:+.0f}" for end in best.difference_interval)
    headline = " ".join(shown.text.split())[:260]
    assert f"influence, {100 * best.difference:+.1f} points vs random" in headline
    assert ("Best: influence" in headline) == best.significant
    assert f"(95% CI {low} to {high})" in headline
    context = toy.evaluate(lm, fewshot_random_seed=42).contexts[0]
    assert context == shown.prompts[0] + context[context.rindex("Note: ") :]
    assert {"influence", "influence_neg", "random", "Test accuracy (%)"} <= {*shown.figures[0]}
    assert {text.split("\n")[0].removeprefix("Note: ") for text in shown.marked} == {*harmful}
    assert "The scores are reliable" in shown.text
    assert [view["name"] for view in shown.tables[0]["views"]] == ["influence, k=4"]
    assert "now uses another prompt" not in shown.text

    toy.score(lm, **{**sizes, "subsets": 40})
    assert "toy_influence now uses another prompt" in page().text


def test_pure_noise_is_called_noise_and_no_gain_is_claimed(toy):
    toy.compare(ScriptedLM(), "toy_influence", {"pool": 20, "dev": 20, "subsets": 150})
    text = page().text
    assert "The scores are indistinguishable from noise" in text
    assert "the marks mean little yet" in text
    assert "could be chance" in text
    least, offered = re.search(r"at least (\S+) subsets.*?To measure (\S+)", text, re.S).groups()
    assert offered == least


def test_a_stored_prompt_has_the_random_labels_or_the_messages_that_were_evaluated(toy):
    lm, options = in_memory(tiny_model()), {"icl_labels": "random"}
    toy.compare(lm, scoring={"apply_chat_template": True}, metadata=options, limit=2)
    spec = ExportSpec(toy.spec(), "messages", seed=42, metadata=options)
    assert json.loads(page().prompts[0]) == json.loads(export(spec).text)


def test_a_single_turn_prompt_is_the_start_of_the_one_message_that_was_evaluated(toy):
    lm, chat = in_memory(tiny_model()), {"apply_chat_template": True, "fewshot_as_multiturn": False}
    toy.score(lm, **chat)
    (message,) = json.loads(page().prompts[0])
    assert (
        toy.evaluate(lm, limit=1, **chat)
        .contexts[0]
        .startswith(f"<user>\n{message['content']}Note: test")
    )


def test_after_scoring_alone_it_opens_with_the_searchs_own_gain_and_prompt(toy):
    gain = toy.score(BiasedLM(), "toy_search").scores.diagnostics["gain"]
    shown = page()
    assert f"Expected gain over random examples: {100 * gain:+.1f} points" in shown.text
    assert shown.prompts == [export(ExportSpec(toy.spec("toy_search"), "text")).text]
    assert shown.marked == []


@pytest.mark.parametrize(("worth", "unit"), [(1, "points"), (100, "in accuracy_percent")])
def test_a_gain_is_in_points_only_if_rows_are_correct_or_wrong_whatever_the_name(
    plain, worth, unit
):
    metric = {"metric": "accuracy_percent", "aggregation": "mean", "higher_is_better": True}
    functions = (
        "def judge(doc, answers):\n"
        "    is_right = ['calm', 'rough'][doc['label']] in answers[0]\n"
        f"    return {{'accuracy_percent': {worth} * is_right}}\n"
    )
    overrides = {"metric_list": [metric], "filter_list": None, "process_results": "!utils.judge"}
    plain.save(functions, **{**GENERATING, **overrides})
    gain = plain.score(WritingLM(), "mine+search").scores.diagnostics["gain"]
    stated = re.search(rf"random examples: (\S+) {unit}", page().text)
    assert float(stated[1]) == pytest.approx(gain * 100 / worth, abs=0.06)
    assert gain > 0


def test_r_squared_bias_and_overlap_are_those_of_the_stored_figures(toy):
    class Leaning(ScriptedLM):
        def answer(self, context, choice, doc):
            is_right = "train" in context and choice.strip() == LABELS[doc["label"]]
            return -9.0 + is_right + np.log(9) * (choice == " rough")

    pool = toy.score(Leaning(), "toy_cbs_maxig", pool=20).scores.examples
    rough = sum(example.answer == "rough" for example in pool) / 20
    lm, _ = planted(toy)
    influence = toy.score(lm, pool=20, dev=20, subsets=100).scores
    perplexity = toy.score(lm, "toy_perplexity", pool=20).scores.by_id
    toy.score(planted(toy, "twin")[0], pool=20, dev=20, subsets=100)
    text = page().text
    pairs = [(np.log(perplexity[id]), score) for id, score in influence.by_id.items()]
    assert f"Perplexity: R² = {np.corrcoef(np.transpose(pairs))[0, 1] ** 2:.2f}" in text
    assert re.search("worstsplit-half influence[34] of 40.8", text)
    assert "gives “rough” 90% of the probability" in text
    assert f"for 100% of the pool, and after calibration for {rough:.0%}" in text


def test_models_that_share_only_a_bias_of_order_are_not_said_to_agree(toy):
    class LastLabel(ScriptedLM):
        def answer(self, context, choice, doc):
            knows = context.split("\n###\n")[-2].endswith(LABELS[0])
            return -1.0 - ((choice.strip() == LABELS[doc["label"]]) != knows)

    for name in ("one", "other"):
        toy.score(LastLabel(pretrained=name), pool=50, dev=2, subsets=400)
    shared = re.findall(r"split-half influence(\d+) of 10", page().text)
    assert len(shared) == 4
    assert max(map(int, shared)) < 6


def test_the_marks_carry_the_verdict_on_their_own_scores_and_the_answer_stays(toy):
    toy.score(planted(toy)[0], pool=20, dev=20, subsets=2)
    assert "have not been checked against noise" in page().text
    toy.score(planted(toy)[0], pool=20, dev=20, subsets=150, metric="probability")
    toy.score(ScriptedLM(), "toy_perplexity", pool=20)
    text = page().text
    assert "influence has selected 4 examples" in text
    assert "checked against noise" not in text


def test_a_command_names_the_pool_that_was_drawn_though_rows_were_too_long(plain):
    plain.rows["train"] += [{"text": f"long{index} " * 5000, "label": 0} for index in range(5)]
    plain.save()
    made = plain.score(ScriptedLM(), "mine+influence", pool=50, num_fewshot=1).scores.made
    assert made.pool < 50
    assert all("--pool 50 " in command for command in page().commands if " study " not in command)


def test_scores_that_differ_by_rounding_alone_are_drawn():
    chart = histogram("flat", [0.5, 0.5 + 1e-16] * 9, "Entropy", None)
    assert b"Entropy" in render(chart, "svg")


def test_a_plot_of_every_pattern_of_six_labels_shows_a_sample_and_says_so():
    marks = [
        ChartPoint("maxig", f"pattern {index}", index, [index - 1, index + 1])
        for index in range(6**4)
    ]
    svg = render(interval_chart("patterns", marks, "Accuracy", "Pattern"), "svg").decode()
    assert "Pattern (62 of 1,296)" in svg
    assert re.findall(r">pattern (\d+)<", svg) == [str(index) for index in range(0, 6**4, 21)]


def test_compare_leaves_a_page_that_is_not_ours_and_a_trial_leaves_a_full_study(toy, caplog):
    Path("paper.html").write_text("Mine")
    done = toy.compare(ScriptedLM(), output_path="paper.csv", report=True)
    assert (done.report, done.failures, Path("paper.html").read_text()) == (None, [], "Mine")
    assert "paper.html is not an icl-select report" in caplog.text
    assert toy.compare(ScriptedLM(), output_path="leaderboard.html", report=True).report == Path(
        "leaderboard.html"
    )
    for limit in (2, 20, 3):
        toy.study(ScriptedLM(), "labels", limit=limit)
    assert re.findall(r"(\d+) test rows, 3 seeds", page().text) == ["3", "20"]


def test_every_command_on_the_page_works_and_adds_what_it_offers(plain, tiny_path, capsys):
    flags = ["-a", f"pretrained={tiny_path}", "--include_path", "tasks", "--dir", "it's here"]
    sizes = ["-f", "3", "--pool", "10", "--dev", "4", "--score_seed", "7", "--subsets", "10"]
    assert main(["score", *flags, *sizes, "-t", "mine+influence", "--encoder", plain.encoder]) == 0
    for command in page(dir="it's here").commands:
        arguments = shlex.split(command)[1:]
        quick = ["--seeds", "2", "--limit", "2"] * (arguments[0] != "score")
        assert main([*arguments, *quick]) == int("transfer" in arguments), command
    assert "influence: top vs bottom" in capsys.readouterr().out
    shown = page(dir="it's here")
    assert [command.split()[2] for command in shown.commands if " study " in command] == [
        "transfer"
    ]
    assert all(
        f"{name}: {why}" in shown.text for name, why in STUDIES.items() if name != "transfer"
    )
    assert all(
        part in shown.text for part in ("Similarity: R²", "Perplexity: R²", "On a content-free")
    )
    assert "since been replaced" not in shown.text
    assert main(["score", *flags, *sizes, "-t", "mine+influence", "--subsets", "9"]) == 0
    assert "since been replaced" not in page(dir="it's here").text  # The longer run is kept.
    shutil.rmtree(next(Path("it's here").glob("scores/*/mine+influence")))
    assert "scores have since been replaced" in page(dir="it's here").text


def test_a_tasks_own_metric_is_checked_with_no_task_at_hand(plain):
    plain.save(**GENERATING)
    r = plain.score(WritingLM(), "mine+datamodel", subsets=60).scores.diagnostics
    shutil.rmtree(plain.tasks)
    assert f"Held-out datamodel: r = {r['held_out_correlation']:.2f}" in page().text


@pytest.mark.parametrize(
    ("folder", "part"),
    [
        ("1", "No prompt is stored"),
        ("1-generating", "Not checked"),
        ("1-studies", "top: How"),
    ],
)
def test_files_of_earlier_releases_give_a_report(folder, part):
    shutil.copytree(FORMATS / folder, "icl_runs")
    shown = page()
    assert part in shown.text
    assert len(shown.tables[0]["examples"]) >= 12


def test_it_needs_no_log_and_names_a_damaged_file_beside_the_rest(toy, capsys):
    toy.score(ScriptedLM(), "toy_influence,toy_cbs_maxig")
    shutil.rmtree("icl_runs/logs")
    assert "This needs the run log" in page().text
    next(toy.root.glob("icl_runs/scores/*/toy_cbs_maxig/*")).write_text("{")
    assert main(["report", "-o", "out"]) == 1
    shown = Page(Path("out/report.html"))
    assert "is damaged" in capsys.readouterr().err
    assert "Left out: The score file" in shown.text
    assert len(shown.tables[0]["examples"]) == 12


@pytest.mark.parametrize("format", ["svg", "pdf"])
def test_each_figure_is_saved_with_no_model_library_loaded_and_no_connection_made(toy, format):
    toy.score(ScriptedLM(), subsets=30)
    program = (
        "import sys; from lm_eval_icl_select.cli import main\n"
        "sys.addaudithook(lambda event, _: event == 'socket.connect' and sys.exit('connected'))\n"
        f"assert main(['report', '--figures', '{format}']) == 0\n"
        "assert not {'torch', 'transformers', 'datasets'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    shown, saved = Page(Path("report.html")), list(Path("report_figures").iterdir())
    assert len(saved) == len(shown.figures) == 4
    assert all(
        path.read_bytes().startswith(b"%PDF" if format == "pdf" else b"<?xml") for path in saved
    )
    links = [
        attributes[key]
        for _, attributes in shown.tags
        for key in ("src", "href")
        if key in attributes
    ]
    assert all(link.startswith(("data:", "#")) for link in links)


def test_no_secret_reaches_the_stored_flags_or_the_page(toy):
    toy.score(ScriptedLM())
    path = next(toy.root.glob("icl_runs/logs/*/*flags.json"))
    secrets = {"base_url": "http://me:hunter2@127.0.0.1/v1?key=hunter2", "api_key": "hunter2"}
    write_flags(path, Flags.of(ModelSpec("local-completions", secrets), toy.spec(), None))
    assert read_flags(path).model == "local-completions"
    shown = page()
    assert "hunter2" not in path.read_text() + Path("report.html").read_text()
    assert "Add your own api_key" in shown.text
    assert all("\n" not in command for command in shown.commands)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"dir": "nothing"}, "no scores, results or studies in nothing"),
        ({"dir": "."}, "Did you mean --dir icl_runs"),
        ({"output_path": "data/train.jsonl"}, "must end in .html"),
        ({"output_path": "paper.pdf"}, "add --figures"),
        ({}, "report.html is not an icl-select report"),
        ({"figures": "png"}, "--figures must be"),
    ],
)
def test_bad_flags_are_refused_and_nothing_is_written(toy, flags, message):
    toy.score(ScriptedLM(), "toy_maxig")
    Path("report.html").write_text("Someone's own")
    before = set(toy.root.rglob("*"))
    with pytest.raises(UsageError, match=message):
        page(**{"output_path": flags and "new.html", **flags})
    assert set(toy.root.rglob("*")) == before
