"""`load_prompt`, and the object that turns new rows into prompts and scores into predictions."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.analysis.calibration import Calibrator
from lm_eval_icl_select.application.pool import Pool
from lm_eval_icl_select.application.prompt_file import PromptFile, read_prompt_file
from lm_eval_icl_select.application.rows import NewRow, Query
from lm_eval_icl_select.application.turns import Messages, Turn, as_messages, as_text, turns_of
from lm_eval_icl_select.errors import UsageError, WindowError
from lm_eval_icl_select.retrieval.ordering import index_to_drop, with_block

if TYPE_CHECKING:
    from lm_eval_icl_select.retrieval.encoder import Encoder

LogProbabilities = Sequence[float] | Mapping[str, float]
"""The log-probability of each continuation: in order, or by its label."""


def load_prompt(
    path: str | Path, *, tokenizer: Any = None, encoder: str | Path | None = None
) -> LoadedPrompt:
    """Load the file that `icl-select export --format prompt` wrote. No code in it is run.

    Args:
        path: The prompt file.
        tokenizer: The model's Hugging Face tokenizer. With it, a prompt that is too long loses
            examples as it did in the evaluation, and `text` applies a chat template.
        encoder: The folder of the retrieval encoder, if the export used a local one.

    Returns:
        The prompt, with its retrieval pool indexed.

    Raises:
        StorageError: The file is missing, damaged or of a newer format.
        UsageError: The prompt needs `tokenizer` or `encoder`, and it was not given.

    Example:
        >>> prompt = load_prompt("icl_export/tickets_search_prompt.json")
        >>> prompt.text("My parcel never came.")
    """
    file = read_prompt_file(Path(path).expanduser())
    if tokenizer is None and file.window and file.window.shortened_test_prompts:
        raise UsageError(
            f"{file.window.shortened_test_prompts} test prompts of {file.task} lost examples to "
            "fit the context window, and only the model's tokenizer can tell which rows do. Pass "
            "it, as in load_prompt(path, tokenizer=...), or export with a smaller --num_fewshot."
        )
    return LoadedPrompt(file, tokenizer, encoder)


class LoadedPrompt:
    """A task's prompt, as it was evaluated. `load_prompt` makes one.

    A row is a mapping that holds `columns`, or a string if there is only one. A method that takes
    a row raises a `RowError` if a column is missing or the template fails on it.

    Attributes:
        task: The name of the exported task.
        model: The model that the export was made for, or None.
        columns: The columns that a row must have.
        labels: The labels in order, or None unless all rows have the same choices.
        is_chat: Whether the prompt was evaluated with a chat template.
        calibration: `contextual`, `batch`, `fitted` or None.
        stop: The stop sequences of a generation task.
        generation_kwargs: Its other settings, under lm-eval's names, such as `max_gen_toks`.
    """

    def __init__(
        self, file: PromptFile, tokenizer: Any = None, encoder: Encoder | str | Path | None = None
    ) -> None:
        self.task, self.model = file.task, file.model
        self.columns = list(dict.fromkeys(file.template.columns.values()))
        self.labels = copy.copy(file.labels)
        self.is_chat = file.chat is not None
        self.calibration = file.calibration.method if file.calibration else None
        self.stop, self.generation_kwargs = list(file.stop), dict(file.generation_kwargs)
        self._file, self._tokenizer = file, tokenizer
        self._pool = Pool(file.retrieval, file.template, encoder) if file.retrieval else None
        self._warnings: set[str] = set()
        chat, source = file.chat, getattr(tokenizer, "chat_template", None)
        is_comparable = isinstance(source, str)  # A tokenizer may have several, or none.
        if chat and is_comparable and digest([source, chat.template_args]) != chat.template_hash:
            self._warn_once("this tokenizer's chat template is not the one that was evaluated.")

    def text(self, row: NewRow) -> str:
        """Return the row's prompt as the text that the model was given.

        Raises:
            UsageError: The prompt has a chat template, and was loaded without `tokenizer`.
            WindowError: The row does not fit the context window.
        """
        if self.is_chat and self._tokenizer is None:
            raise UsageError(
                f"{self.task} was evaluated with a chat template. Call messages(row), or give "
                "load_prompt the model's tokenizer, which holds that template."
            )
        return self._as_sent(self._turns(row))

    def messages(self, row: NewRow) -> Messages:
        """Return the row's prompt as chat messages.

        If the task has a `gen_prefix`, the last message is the assistant's, to be continued.

        Raises:
            WindowError: The row does not fit the context window.
        """
        if not self.is_chat:
            self._warn_once(
                "this prompt was evaluated as text(row), and its results need not hold for "
                "messages(row). For a chat model, score and export with --apply_chat_template."
            )
        return as_messages(self._turns(row), self._file.chat)

    def continuations(self, row: NewRow | None = None) -> list[str]:
        """Return the exact text to score after the prompt, for each choice in order.

        `row` is needed only if the choices depend on it.
        """
        return [self._file.template.choice_delimiter + choice for choice in self._choices(row)]

    def predict(self, logprobs: LogProbabilities, row: NewRow | None = None) -> str:
        """Return the predicted label, after the file's calibration if it has one.

        Args:
            logprobs: The log-probability of each of `continuations`, summed over its tokens. It is
                a list in that order, or a mapping from each label or from each continuation.
            row: The row, which is needed only if the task has no `labels`.

        Raises:
            UsageError: A label is missing or unknown, or a number is not a log-probability.
        """
        names, values = self._calibrated(logprobs, row)
        return names[int(np.argmax(values))]

    def probabilities(
        self, logprobs: LogProbabilities, row: NewRow | None = None
    ) -> dict[str, float]:
        """Return each label's probability: the softmax of the values that `predict` compares."""
        names, values = self._calibrated(logprobs, row)
        probabilities = dict.fromkeys(names, 0.0)
        for name, value in zip(names, np.exp(values - np.logaddexp.reduce(values)), strict=True):
            probabilities[name] += float(value)  # A row may list a choice twice.
        return probabilities

    def _turns(self, row: NewRow) -> list[Turn]:
        """Return the row's prompt, with as many of its examples as fit the context window."""
        file, query = self._file, Query(self._file.template, row)
        tail_size = file.retrieval.count if file.retrieval else 0
        nearest = self._pool.nearest(query, len(file.examples) + tail_size) if self._pool else []
        shots = with_block(file.examples, nearest, tail_size)
        while not self._fits(turns := turns_of(file.template, shots, query), query):
            # A contextual calibration holds only for the examples that it was measured with.
            if not shots or self.calibration == "contextual":
                examples = "the calibrated examples" if shots else "no examples"
                raise WindowError(
                    f"This row does not fit the context window of {self.task} with {examples}: "
                    f"{query.question[:80]!r}... Shorten it."
                )
            del shots[index_to_drop(len(shots), tail_size)]
        return turns

    def _fits(self, turns: Sequence[Turn], query: Query) -> bool:
        if (window := self._file.window) is None:
            return True
        if self._tokenizer is None:
            size = len(as_text(turns).encode(errors="replace"))
            if size > max(window.longest_test_prompt, window.max_tokens):
                self._warn_once(
                    "a prompt is longer than any that was evaluated, and may not fit the context "
                    "window. Give load_prompt the tokenizer, to drop examples as lm_eval would."
                )
            return True
        text, delimiter = self._as_sent(turns), self._file.template.choice_delimiter
        is_scored = self._file.output_type == "multiple_choice"
        endings = [delimiter + choice for choice in query.choices] if is_scored else [""]
        texts = [text + ending for ending in endings]
        tokens = self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        return max(map(len, tokens)) <= window.max_tokens

    def _as_sent(self, turns: Sequence[Turn]) -> str:
        if (chat := self._file.chat) is None:
            return as_text(turns)
        is_continued = turns[-1].role == "assistant"
        options = {
            **chat.template_args,
            "tokenize": False,
            "add_generation_prompt": not is_continued,
            "continue_final_message": is_continued,
        }
        return str(self._tokenizer.apply_chat_template(as_messages(turns, chat), **options))

    def _choices(self, row: NewRow | None) -> list[str]:
        template = self._file.template
        if self._file.output_type != "multiple_choice":
            raise UsageError(
                f"{self.task} is not multiple-choice, so it has no continuations to compare. "
                "Have the model continue the prompt, up to one of the sequences in `stop`."
            )
        if isinstance(template.doc_to_choice, list):
            return template.doc_to_choice
        if row is None:
            raise UsageError(f"The choices of {self.task} depend on the row. Pass that too.")
        return Query(template, row).choices

    def _calibrated(self, logprobs: LogProbabilities, row: NewRow | None) -> tuple[list[str], Any]:
        """Return the labels, and an array of their calibrated log-likelihoods."""
        choices = self._choices(row)
        names = self._file.labels or choices
        if isinstance(self._file.template.doc_to_choice, str):
            if self.calibration and choices != names:
                raise UsageError(f"{self.task} is calibrated for the choices {names} only.")
            names = choices
        if isinstance(logprobs, Mapping):
            spellings = (names, choices, self.continuations(row))
            keys = next((keys for keys in spellings if set(keys) == set(logprobs)), None)
            if keys is None:
                missing = [name for name in names if name not in logprobs]
                unknown = [key for key in logprobs if key not in names]
                raise UsageError(
                    f"Give a log-probability for each label of {self.task}, and no others. "
                    f"Missing: {missing!r:.200}. Unknown: {unknown!r:.200}."
                )
            logprobs = [logprobs[key] for key in keys]
        values = _log_probabilities(logprobs, len(names))
        if stored := self._file.calibration:
            values = Calibrator(stored.log_bias, stored.weights).calibrate(values)
        return names, np.array(values)

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            logger.warning("%s: %s", self.task, message)


def _log_probabilities(given: Sequence[float], count: int) -> list[float]:
    try:
        values = [float(value) for value in given]
    except (TypeError, ValueError):
        values = []
    # A certain label's log-probability may be rounded to just above zero.
    if len(values) != count or not all(-np.inf < value < 1e-3 for value in values):
        raise UsageError(
            f"Give {count} finite log-probabilities, one for each continuation and none above "
            f"zero, and not {given!r:.200}."
        )
    return values
