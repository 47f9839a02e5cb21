"""The benchmark's data sets, each written out as a task with a fixed list of labelled rows."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import datasets
import yaml

Doc = dict[str, Any]
_TREC = {"NUM": "Number", "LOC": "Location", "HUM": "Person"}
_TREC |= {"DESC": "Description", "ENTY": "Entity", "ABBR": "Abbreviation"}


class DataSet(NamedTuple):
    path: str
    """A Hub id, or the start of the names of two CSV files in the working directory."""
    template: str
    answer: Callable[[Doc], str | None]
    """The function that gives a row's answer, or None to leave the row out."""
    test_rows: int = 200
    max_gen_toks: int | None = None
    """If the model writes its answers, their greatest length in tokens."""
    lists_labels: bool = False


def _named(*labels: str) -> Callable[[Doc], str | None]:
    return lambda doc: labels[doc["label"]] if doc["label"] >= 0 else None


DATA_SETS = {
    "trec": DataSet(
        "SetFit/TREC-QC",
        "Question: {{text}}\nAnswer Type:",
        lambda doc: _TREC[doc["label_coarse_original"]],
    ),
    "sst2": DataSet("SetFit/sst2", "Review: {{text}}\nSentiment:", _named("Negative", "Positive")),
    "agnews": DataSet(
        "fancyzhx/ag_news",
        "Article: {{text}}\nAnswer:",
        _named("World", "Sports", "Business", "Technology"),
    ),
    "snli": DataSet(
        "stanfordnlp/snli",
        "{{premise}}\nquestion: {{hypothesis}} True, False, or Neither?\nanswer:",
        _named("True", "Neither", "False"),
    ),
    "banking77": DataSet(
        "banking77",
        "Message: {{text}}\nIntent:",
        lambda doc: doc["category"].replace("_", " ").lower(),
        test_rows=100,
        # Writing one intent costs a tenth of the tokens of comparing all 77.
        max_gen_toks=12,
        lists_labels=True,
    ),
    "cogs": DataSet(
        "cogs",
        "Sentence: {{sentence}}\nLogical form:",
        # Sentences of up to four words and a full stop, whose forms are half as long as the mean.
        lambda doc: doc["logical_form"] if len(doc["sentence"].split()) <= 5 else None,
        test_rows=100,
        max_gen_toks=56,
    ),
}


def write_task(name: str, labelled: int | None, pool: int, folder: Path) -> None:
    """Write the task `name`, whose training split is all the rows that any method may use.

    `labelled` is their number, or None for the whole split. `pool` is the seed that draws them.
    """
    data_set = DATA_SETS[name]
    train, test = (_rows(data_set, split) for split in ("train", "test"))
    labels = sorted({doc["answer"] for doc in (*train, *test)})
    Random(f"train {pool}").shuffle(train)
    Random("test").shuffle(test)
    folder.mkdir(parents=True, exist_ok=True)
    files = {}
    for split, docs in (("train", train[:labelled]), ("test", test[: data_set.test_rows])):
        files[split] = str((path := folder / f"{split}.jsonl").resolve())
        text = "".join(json.dumps(doc) + "\n" for doc in docs)
        if not path.exists() or path.read_text() != text:
            path.write_text(text)
    config: Doc = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files},
        "training_split": "train",
        "test_split": "test",
        "doc_to_text": data_set.template,
        "doc_to_target": "answer",
        "output_type": "multiple_choice",
        "doc_to_choice": labels,
        "metric_list": [{"metric": "acc"}],
    }
    if data_set.lists_labels:
        config["description"] = f"The intents are: {', '.join(labels)}.\n\n"
    if limit := data_set.max_gen_toks:
        del config["doc_to_choice"]
        steps = [{"function": "remove_whitespace"}, {"function": "take_first"}]
        config |= {
            "output_type": "generate_until",
            "generation_kwargs": {"until": ["\n"], "max_gen_toks": limit, "do_sample": False},
            "filter_list": [{"name": "stripped", "filter": steps}],
            "metric_list": [{"metric": "exact_match"}],
        }
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(config))


def _rows(data_set: DataSet, split: str) -> list[Doc]:
    if "/" in data_set.path:
        rows = datasets.load_dataset(data_set.path, split=split)
    else:
        rows = datasets.load_dataset("csv", data_files=f"{data_set.path}_{split}.csv")["train"]
    inputs = [column for column in rows.column_names if f"{{{{{column}}}}}" in data_set.template]
    answers = ((doc, data_set.answer(doc)) for doc in rows)
    return [{**{c: doc[c] for c in inputs}, "answer": answer} for doc, answer in answers if answer]
