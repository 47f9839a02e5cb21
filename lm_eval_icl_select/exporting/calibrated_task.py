"""An lm-eval task that also reports `acc_calibrated`, by the calibration beside this file.

    prediction = argmax(weights @ log-likelihoods - log_bias)

It is a class because lm-eval calls no metric function on a multiple-choice task, and because
`process_results` in a YAML would replace the task's own metrics. `icl-select export` copies this
file, so it imports only lm-eval and NumPy.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval.api.metrics import mean
from lm_eval.api.task import ConfigurableTask

METRIC = "acc_calibrated"


class CalibratedTask(ConfigurableTask):
    """A multiple-choice task with one more metric."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config={key: value for key, value in config.items() if key != "class"})
        calibration = json.loads(Path(__file__).with_suffix(".json").read_text(encoding="utf-8"))
        self.log_bias = np.array(calibration["log_bias"])
        self.weights = np.array(calibration["weights"] or np.eye(len(self.log_bias)))

    def process_results(self, doc: dict[str, Any], results: list[Any]) -> dict[str, Any]:
        choices = self.doc_to_choice(doc)
        # `acc_mutual_info` appends the results of its own requests.
        loglikelihoods = [float(value) for value, _ in results[: len(choices)]]
        prediction = int(np.argmax(self.weights @ loglikelihoods - self.log_bias))
        target = self.doc_to_text(doc) if self.multiple_input else self.doc_to_target(doc)
        label = choices.index(target) if target in choices else target
        return {**super().process_results(doc, results), METRIC: float(prediction == label)}

    def aggregation(self) -> dict[str, Any]:
        return {**super().aggregation(), METRIC: mean}

    def higher_is_better(self) -> dict[str, Any]:
        return {**super().higher_is_better(), METRIC: True}
