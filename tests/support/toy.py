"""A small template with made-up rows, scored and evaluated through the real harness."""

import json
import random

import lm_eval
import yaml

from lm_eval_icl_select import CompareSpec, ScoreSpec, StudySpec, compare, score, study
from lm_eval_icl_select.harness.loading import load_tasks, task_manager

LABELS = ["calm", "rough"]
_WORDS = ["sea", "wind", "rain", "sun", "boat", "fog", "tide", "cliff"]
_CLASS = "class: !function lm_eval_icl_select.harness.task.SelectionTask\n"


def toy_rows(split, count):
    draw = random.Random(split)
    return [
        {"text": f"{split}{index} " + " ".join(draw.choices(_WORDS, k=3)), "label": index % 2}
        for index in range(count)
    ]


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


class Toy:
    def __init__(self, root, encoder):
        self.root = root
        self.encoder = encoder
        self.tasks = root / "tasks"
        self.rows = {"train": toy_rows("train", 60), "test": toy_rows("test", 20)}
        self.config = {
            "task": "toy_influence",
            "icl": {
                "name": "toy",
                "selector": "influence",
                "num_fewshot": 4,
                "pool": 12,
                "dev": 8,
                "test": 20,
            },
            "dataset_path": str(root / "data"),
            "training_split": "train",
            "test_split": "test",
            "output_type": "multiple_choice",
            "doc_to_text": "Note: {{text}}\nKind:",
            "doc_to_choice": LABELS,
            "doc_to_target": "label",
            "fewshot_delimiter": "\n###\n",
            "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
        }
        self.save()

    def save(self):
        for split, rows in self.rows.items():
            write_rows(self.root / "data" / f"{split}.jsonl", rows)
        self.tasks.mkdir(exist_ok=True)
        (self.tasks / "toy.yaml").write_text(_CLASS + yaml.safe_dump(self.config))

    def load(self, name="toy_influence"):
        return load_tasks(ScoreSpec([name], include_path=self.tasks))[0]

    def spec(self, tasks="toy_influence", **flags):
        defaults = {"subsets": 12, "encoder": self.encoder, "include_path": self.tasks}
        return ScoreSpec(tasks, **{**defaults, **flags})

    def compare(self, lm, tasks="toy_influence", scoring=(), **flags):
        return compare(lm, self.compare_spec(tasks, scoring, **flags))

    def compare_spec(self, tasks="toy_influence", scoring=(), **flags):
        return CompareSpec(
            self.spec(tasks, **dict(scoring)), **{"seeds": 2, "report": False, **flags}
        )

    def study(self, lm, name, tasks="toy_influence", scoring=(), **flags):
        (done,) = study(lm, self.experiment(name, tasks, scoring, **flags))
        return done.data

    def experiment(self, name, tasks="toy_influence", scoring=(), **flags):
        spec = ScoreSpec(tasks, include_path=self.tasks, **dict(scoring))
        return StudySpec(name, spec, **{"seeds": 3, **flags})

    def score(self, lm, task="toy_influence", **flags):
        return score(lm, self.spec(task, **flags))[0]

    def evaluate(self, lm, task="toy_influence", metadata=None, **settings):
        manager = task_manager(self.tasks, metadata)
        output = lm_eval.simple_evaluate(
            model=lm, tasks=[task], task_manager=manager, bootstrap_iters=0, **settings
        )
        return Evaluation(output, task)


class Evaluation:
    def __init__(self, output, task):
        self.output = output
        self.record = output["configs"][task]["icl_select"]
        self.n_shot = output["n-shot"][task]
        self.accuracy = output["results"][task]["acc,none"]
        self.requests = [args for sample in output["samples"][task] for args in sample["arguments"]]
        self.contexts = [sample["arguments"][0][0] for sample in output["samples"][task]]
