"""The toy as an ordinary lm-eval task called `mine`, and a model that writes its answers."""

import re

import lm_eval
import yaml

from lm_eval_icl_select.harness.loading import task_manager
from tests.support.models import BiasedLM
from tests.support.toy import LABELS, Toy, write_rows

GENERATING = {
    "output_type": "generate_until",
    "doc_to_choice": None,
    "doc_to_target": "{{['calm', 'rough'][label]}}",
    "generation_kwargs": {"until": ["\n"], "max_gen_toks": 4, "do_sample": False},
    "filter_list": [
        {
            "name": name,
            "filter": [{"function": "regex", "regex_pattern": pattern}, {"function": "take_first"}],
        }
        for name, pattern in (("word", r"is (\w+)"), ("never", "(xyz)"))
    ],
    "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
}


class Plain(Toy):
    def save(self, functions="", **changes):
        """A value such as `!utils.name` names one of `functions`."""
        self.config = {**self.config, "task": "mine", "icl": None, **changes}
        for split, rows in self.rows.items():
            write_rows(self.root / "data" / f"{split}.jsonl", rows)
        self.write("mine", self.config)
        if functions:
            (self.tasks / "utils.py").write_text(functions)

    def write(self, name, config):
        self.tasks.mkdir(exist_ok=True)
        text = yaml.safe_dump({key: value for key, value in config.items() if value is not None})
        (self.tasks / f"{name}.yaml").write_text(re.sub(r"'!(utils\.\w+)'", r"!function \1", text))

    def spec(self, tasks="mine+influence", **flags):
        return super().spec(tasks, **{"num_fewshot": 4, "pool": 12, "dev": 8, **flags})

    def score(self, lm, task="mine+influence", **flags):
        return super().score(lm, task, **flags)

    def run(self, lm, tasks, metadata=None, folder=None, **settings):
        manager = task_manager(folder or self.tasks, metadata)
        return lm_eval.simple_evaluate(
            model=lm, tasks=tasks, task_manager=manager, bootstrap_iters=0, **settings
        )


class WritingLM(BiasedLM):
    def generate_until(self, requests):
        self.note(requests, [(request.args[0], "") for request in requests])
        return [
            " It is "
            + max(LABELS, key=lambda label: self.answer(request.args[0], label, request.doc))
            for request in requests
        ]


def requests_of(output, task):
    return [list(sample["arguments"]) for sample in output["samples"][task]]
