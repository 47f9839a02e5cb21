"""The public API for writing a selector.

A `Selector` names the measurements that it needs, and has a function that turns them (`Evidence`)
into a score for each pool example (`Scoring`). The package runs the model, stores the scores and
builds the prompts. This selector picks the examples with the shortest text:

    def lengths(evidence: Evidence) -> Scoring:
        return Scoring([Estimate(len(example.text)) for example in evidence.pool])

    SHORTEST = Selector(lengths, "length", needs=(), higher_is_better=False)

Declare it as an entry point of your package, and `trec_shortest` and `piqa+shortest` become tasks:

    [project.entry-points."lm_eval_icl_select.selectors"]
    shortest = "my_selectors:SHORTEST"
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, NamedTuple

from lm_eval_icl_select.analysis.metrics import Metric

if TYPE_CHECKING:
    from lm_eval_icl_select.core.example import Example
    from lm_eval_icl_select.retrieval.base import Retriever
    from lm_eval_icl_select.retrieval.encoder import Encoder
    from lm_eval_icl_select.search.posterior import History
    from lm_eval_icl_select.search.race import Race
    from lm_eval_icl_select.storage.run_log import Measurement
    from lm_eval_icl_select.storage.score_file import Strategy

# With a tail of a quarter, a query costs under a third of the tokens of k retrieved examples.
_EXAMPLES_PER_TAIL_EXAMPLE = 4

Need = Literal[
    "subsets",
    "one_shot",
    "zero_shot",
    "content_free",
    "perplexity",
    "embeddings",
    "pool_embeddings",
    "search",
    "search_knn",
    "race",
]
"""A kind of run that a selector can ask for. Selectors that need the same run share it.

- "subsets": the choices' log-likelihoods on dev, under each random subset of k examples.
- "one_shot": the same, under each pool example alone.
- "zero_shot": the same on the pool, with no examples. These queries have no labels.
- "content_free": the same on three content-free inputs, such as "N/A", for each list of choices.
- "perplexity": each pool example's log-likelihood, answer included, and its number of tokens.
- "embeddings": the sentence embedding of each dev and pool input.
- "pool_embeddings": the same for the pool alone, without the template's words, as in retrieval.
- "search": the choices' log-likelihoods under each prompt that the `search` selector tries.
- "search_knn" and "race": the other runs of `auto`, which no other selector can ask for.
"""


@dataclass(frozen=True)
class Recorded:
    """One run's measurements, as read from its run log.

    A measurement is one list of examples (`shots`, as pool indices) tried on some queries. A budget
    may have stopped the run early, so some examples or queries may have no measurement.
    """

    queries: Sequence[Example]
    """The rows that the run measures. `Measurement.queries` holds indices into this sequence."""
    measurements: Callable[[], Iterable[Measurement]]
    """A function that reads the measurements in order. Each call starts from the first one."""
    chosen_metric: Metric | None = None
    """The metric that the run is scored by, or None for accuracy. Read it through `metric`."""
    history: History | None = None
    """For "search", the measurements grouped by prompt, with the posterior that they give."""
    race: Race | None = None
    """For "race", each candidate's answers, and the winner."""

    @property
    def metric(self) -> Metric:
        """The metric that the user chose, which is accuracy by default.

        `metric.overall(measurement)` gives one number for a measurement, and
        `metric.by_query(measurement)` one for each of its queries. Higher is better for both.

        Raises:
            ValueError: The queries have no labels, as in "zero_shot" and "content_free".
        """
        if not self.chosen_metric and all(query.label is None for query in self.queries):
            raise ValueError("this evidence has no labels, so it has no metric")
        return self.chosen_metric or Metric(self.queries)

    def by_query(self) -> Iterator[tuple[Example, list[float]]]:
        """Iterate over the queries of every measurement.

        Yields:
            A query and the values measured for it, such as its choices' log-likelihoods (see
            `Need`). A query appears once for each measurement that includes it.
        """
        for measurement in self.measurements():
            for index, values in zip(measurement.queries, measurement.values, strict=True):
                yield self.queries[index], values


@dataclass(frozen=True)
class Evidence:
    """The input of a selector's scoring function."""

    pool: Sequence[Example]
    """The candidate examples. A pool index is an index into this sequence."""
    runs: Mapping[Need, Recorded]
    """The run for each entry of `Selector.needs`."""


class Estimate(NamedTuple):
    """The score of one pool example. `Estimate()` stands for an example with no score."""

    score: float | None = None
    """A finite number, or None if there is none. Only scored examples can be picked by rank."""
    stderr: float | None = None
    """The standard error of the score, if the method has one."""
    subsets: int | None = None
    """The number of measured subsets or prompts that showed the example, if the method has any."""


@dataclass(frozen=True)
class Scoring:
    """The output of a selector's scoring function, which is saved in the score file."""

    estimates: Sequence[Estimate]
    """One estimate for each example of `Evidence.pool`, in the same order."""
    ordered_set: Sequence[int] | None = None
    """For a selector with `picks_set`: the prompt, as distinct pool indices in prompt order."""
    diagnostics: Mapping[str, float | None] = field(default_factory=dict)
    """Named figures about the whole run, such as a goodness of fit. Each is finite or None."""
    strategies: Sequence[Strategy] = ()
    """For `auto`: the strategies that it tried, with the chosen one first."""


class ShotPolicy(ABC):
    """The rule that decides which examples a query gets, and in which order."""

    @abstractmethod
    def shots_for(self, query: Example) -> Sequence[Example]:
        """Return the examples to show before `query`.

        Args:
            query: The test question. Its `label` is always None.

        Returns:
            Up to k examples from the pool, in prompt order. If they do not all fit the model's
            context window, `index_to_drop` decides which are left out.
        """

    def shots_for_all(self, queries: Sequence[Example]) -> Sequence[Sequence[Example]]:
        """Return `shots_for` of each query. Override it if many queries at once are faster."""
        return [self.shots_for(query) for query in queries]

    def index_to_drop(self, count: int) -> int:
        """Return which example a prompt of `count` examples loses if it is too long: the last."""
        return count - 1


@dataclass(frozen=True)
class FixedShots(ShotPolicy):
    """The policy that gives every query the same examples."""

    shots: Sequence[Example]
    """The examples, in prompt order."""

    def shots_for(self, query: Example) -> Sequence[Example]:
        """Return the fixed examples.

        Args:
            query: The test question, which is ignored.

        Returns:
            `shots`, in prompt order.
        """
        return self.shots


@dataclass(frozen=True)
class Selector:
    """A method of choosing few-shot examples: what it measures, and how it ranks the pool."""

    score: Callable[[Evidence], Scoring] | None
    """The scoring function. With None, examples are picked at random by the few-shot seed.

    `icl-select score` calls it after the runs in `needs` are measured. If it raises, the error is
    reported as a `UsageError` that names the selector, and the runs are kept.
    """
    score_name: str | None
    """What tables and reports call the score, such as "influence". None if there is no score.

    The word "accuracy" in it is replaced by the name of the metric that the user chose.
    """
    needs: tuple[Need, ...]
    """The runs that `score` reads from `Evidence.runs`."""
    reads_labels: bool = True
    """Whether the method uses the pool's labels. If so, its pool is stratified by label."""
    higher_is_better: bool = True
    """Whether a higher score means a better example. False for a score such as perplexity."""
    picks_worst: bool = False
    """Whether the selector picks the worst examples, as a negative control. See `negative`."""
    keeps_order: bool = False
    """Whether the picked examples keep their order. By default the few-shot seed shuffles them."""
    picks_set: bool = False
    """Whether the selector picks one whole prompt, given as `Scoring.ordered_set`.

    Its scores then do not rank the examples, and its score file holds for one k only.
    """
    policy: Callable[[Sequence[Example], int, int], ShotPolicy] | None = None
    """For a selector that picks examples per query: a function that builds its `ShotPolicy`.

    The arguments are the ranked pool, k and the few-shot seed. Unlabelled examples, and those that
    `score` gave no score, are left out. If `score` is None, the pool is all the spare labelled
    rows. With no policy, every query gets the ranking's first k examples.
    """
    description: str = ""
    """One line of at most 75 characters, which `icl-select score --help` prints."""
    balances: bool = False
    """Whether the picks are taken evenly from each label by default, on a task that has labels."""
    retriever: Callable[[Sequence[str], Encoder], Retriever] | None = None
    """For a retrieval selector: a function that indexes the pool's inputs.

    If the selector has a `score` too, its picks are a fixed block before a retrieved tail.
    """
    uses_encoder: bool = False
    """Whether the selector embeds inputs with the retrieval encoder, which `--encoder` changes."""

    @property
    def is_per_query(self) -> bool:
        """Whether each query gets examples of its own."""
        return bool(self.policy or self.retriever)

    @property
    def chooses_strategy(self) -> bool:
        """Whether scoring decides which other selector builds the prompts, as `auto` does."""
        return "race" in self.needs

    @property
    def retrieves(self) -> bool:
        """Whether queries get examples from all the spare rows, unless `--pool` narrows those."""
        return bool(self.retriever or (self.policy and not self.score))

    def block_size(self, k: int) -> int:
        """Return how many of a prompt's k examples are not retrieved, but picked by `score`."""
        if not self.retrieves:
            return k
        if not self.score:
            return 0
        return k - max(k // _EXAMPLES_PER_TAIL_EXAMPLE, 1) if k > 1 else 1

    @property
    def highest_first(self) -> bool:
        """Whether the examples with the highest scores are picked first."""
        return self.higher_is_better != self.picks_worst

    @property
    def has_length(self) -> bool:
        """Whether `--subsets` sets how long the selector's run goes on."""
        return "subsets" in self.needs or "search" in self.needs

    @property
    def has_metric(self) -> bool:
        """Whether the scores depend on a metric measured on dev, so that `--metric` applies."""
        return self.has_length or "one_shot" in self.needs

    @property
    def uses_dev(self) -> bool:
        """Whether the scores depend on the dev set."""
        return self.has_metric or "embeddings" in self.needs

    def negative(self) -> Selector:
        """Make this selector's negative control, which picks the worst examples.

        Register it under this selector's name plus `_neg`, so that the leaderboard ranks it with
        the other negative controls.

        Returns:
            A copy with `picks_worst` set, and a description that says so.
        """
        end = "lowest" if self.higher_is_better else "highest"
        description = f"Negative control: the examples with the {end} {self.score_name or 'score'}"
        return replace(self, picks_worst=True, description=description)


RANDOM = Selector(None, None, needs=(), description="Random examples, balanced by label (baseline)")
"""The baseline: k examples drawn by the few-shot seed, balanced by label if the task has labels."""
