"""The studies from Liu and Wang 2023: patterns, labels, top and addons."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice, product
from random import Random

from lm_eval_icl_select.analysis.metrics import Metric
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.evaluation.setting import reported_metric
from lm_eval_icl_select.prompting.calibration import content_free_rows
from lm_eval_icl_select.selection.policy import probe_rows
from lm_eval_icl_select.studies.context import StudyContext
from lm_eval_icl_select.studies.experiment import (
    Arm,
    Contrast,
    Experiment,
    random_arm,
    versus_random,
)

_PATTERN_LENGTH = 4
_PATTERNS = 16
_TOP_EXAMPLES = 10
_DRAWS_PER_PATTERN = 50


def patterns(context: StudyContext) -> Experiment:
    """Test label patterns (Figs. 1 and 4). Each position takes its label's best unused example."""
    names = context.task.splits.labels
    if names is None or not context.task.shows_choices:
        raise UsageError(
            f"The questions of {context.title} share no list of labels, so it has no patterns. "
            "Choose another task or study."
        )
    k = context.resolve_k(_PATTERN_LENGTH)
    sources, random = context.ranking_sources(k), context.random
    available = Counter(row.example.answer for row in random.rows.values())
    for source in sources:
        available &= Counter(row.example.answer for row in source.ranking())
    count = context.spec.count or _PATTERNS
    chosen = _patterns(names, k, available, count, context.scoring.seed_of_scoring)
    if not chosen:
        raise UsageError(
            f"{context.title} has too few labelled examples for {k}. Score a larger --pool."
        )
    arms = defaultdict(list)
    for source, pattern in product((*sources, random), chosen):
        prompts = source.prompts(k, context.seeds, icl_labels=pattern)
        arms[source.name].append(Arm(source.name, "/".join(pattern), prompts))
    contrasts = [
        versus_random(f"{name} vs random, over the patterns", arms[name], arms["random"])
        for name in (source.name for source in sources)
    ]
    contrasts += _by_diversity(arms, [len(set(pattern)) for pattern in chosen])
    notes = []
    if len(chosen) < len(names) ** k:
        notes.append(
            f"These are {len(chosen)} of the {len(names) ** k:,} patterns, drawn from those that "
            "the pool can fill. --count asks for more."
        )
    return Experiment(context, "Pattern", list(chain(*arms.values())), contrasts, notes=notes)


def labels(context: StudyContext) -> Experiment:
    """Test the same examples in the same order, with gold and with random labels (section 6.1)."""
    if not context.task.shows_choices:
        raise UsageError(
            f"The examples of {context.title} do not end in one of several choices, so they cannot "
            "be given random labels. Choose another task or study."
        )
    arms, contrasts = [], []
    for source in (*map(context.source, context.tasks), context.random):
        gold, random = (
            Arm(source.name, kind, source.prompts(context.k, context.seeds, icl_labels=kind))
            for kind in ("gold", "random")
        )
        arms += [gold, random]
        contrasts.append(Contrast(f"{source.name}: random vs gold labels", [random], [gold]))
    return Experiment(context, "Labels", arms, contrasts)


def top(context: StudyContext) -> Experiment:
    """Test each of the top-ranked examples as a one-shot prompt (section 6.2)."""
    task, random, arms, contrasts = context.task, random_arm(context, 1), [], []
    for source in context.ranking_sources():
        best = source.labelled(source.ranking()[: context.spec.count or _TOP_EXAMPLES])
        if not best:
            raise UsageError(f"{source.scores.task} has no scored example. Score it for longer.")
        ranked_arms = [
            Arm(source.name, str(rank), [[row]] * len(context.seeds), text=task.shot_text(row))
            for rank, row in enumerate(best, 1)
        ]
        arms += ranked_arms
        name = f"{source.name}: its top {len(ranked_arms)} vs random"
        contrasts.append(versus_random(name, ranked_arms, [random], len(ranked_arms)))
    return Experiment(context, "Rank", [*arms, random], contrasts)


def addons(context: StudyContext) -> Experiment:
    """Test order probing, calibration, and both together (section 5.2)."""
    task = context.task
    if not task.has_choices:
        raise UsageError(
            f"{context.title} is not multiple-choice, so it has no probabilities to calibrate or "
            "probe. Choose another task or study."
        )
    content_free_rows(task, context.test.rows[:1])  # It raises if the task cannot be calibrated.
    can_probe = task.has_labels and context.k > 1
    arms, contrasts = [], []
    for source in (*map(context.source, context.tasks), context.random):
        prompts = source.prompts(context.k, context.seeds)
        plain = Arm(source.name, "neither", prompts)
        others = [Arm(source.name, "calibration", prompts, calibrated=True)]
        if can_probe:
            dev = context.evaluator("dev", probe_rows(task, source.scores, source.rows))
            others.append(Arm(source.name, "order probing", prompts, probes=dev))
            others.append(Arm(source.name, "both", prompts, calibrated=True, probes=dev))
        arms += [plain, *others]
        for arm in others:
            contrasts.append(Contrast(f"{arm.series}: {arm.level} vs neither", [arm], [plain]))
    notes = []
    if not can_probe:
        notes.append("Order probing needs two examples or more, and one list of labels.")
    if reported_metric(task, context.scoring.metric, []).name != Metric.name:
        notes.append("Calibration gives only a prediction, so this is not the task's own metric.")
    return Experiment(context, "Option", arms, contrasts, notes=notes)


def _by_diversity(arms: Mapping[str, Sequence[Arm]], counts: Sequence[int]) -> Iterator[Contrast]:
    """Yield contrasts of the patterns with the most distinct labels and those with the fewest.

    `counts` has each pattern's number of distinct labels. The groups are fixed in advance, because
    comparing the best pattern with the worst would be biased.
    """
    most, fewest = max(counts), min(counts)
    if most == fewest:
        return
    for name, patterns in arms.items():
        varied = [arm for arm, count in zip(patterns, counts, strict=True) if count == most]
        uniform = [arm for arm, count in zip(patterns, counts, strict=True) if count == fewest]
        yield Contrast(f"{name}: {most} different labels vs {fewest}", varied, uniform)


def _patterns(
    names: Sequence[str], k: int, available: Counter[str | None], count: int, seed: int
) -> list[tuple[str, ...]]:
    """Return up to `count` label patterns that the `available` examples of each label can fill."""
    random = Random(f"patterns {seed}")
    drawn = (tuple(random.choices(names, k=k)) for _ in range(_DRAWS_PER_PATTERN * count))
    candidates = product(names, repeat=k) if len(names) ** k <= count else dict.fromkeys(drawn)
    possible = (pattern for pattern in candidates if Counter[str | None](pattern) <= available)
    return sorted(islice(possible, count), key=lambda pattern: [*map(names.index, pattern)])
