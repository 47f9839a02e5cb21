"""The search's preference for easy examples."""

import random
from collections import Counter

import pytest

from lm_eval_icl_select.search.sampling import EasyExampleSampler
from tests.support.models import BiasedLM
from tests.support.toy import LABELS, toy_rows


@pytest.mark.parametrize("seed", range(5))
def test_wide_margins_are_drawn_most_and_no_example_or_label_is_lost(seed):
    draws = random.Random(seed)
    labels = [0] * 20 + [1] * 10 + [2] * 2
    # The second label's margins are all below the first's, and the third has none.
    margins = {index: -index + draws.random() / 2 for index in range(30)}
    sampler = EasyExampleSampler(labels, margins)
    counts = Counter(sampler.example(draws) for _ in range(6400))
    assert len(counts) == len(labels)
    assert min(counts[0], counts[20]) > 5 * max(counts[19], counts[29])
    for label, size in Counter(labels).items():
        drawn = sum(count for index, count in counts.items() if labels[index] == label)
        assert drawn == pytest.approx(200 * size, rel=0.2)

    prompts = [sampler.prompt(8, draws) for _ in range(300)]
    assert all(len(set(prompt)) == 8 for prompt in prompts)
    first, last = (Counter(prompt[position] for prompt in prompts) for position in (0, -1))
    assert first[0] + first[20] < 2 * (last[0] + last[20])
    assert sum(0 in prompt for prompt in prompts) > 3 * sum(19 in prompt for prompt in prompts)


def test_a_search_seldom_shows_the_examples_that_the_model_gets_wrong(toy):
    toy.rows["train"] = toy_rows("train", 90)
    toy.save()
    pool = toy.load().splits.draw(32, 0, 42, True).pool
    hard = {row["text"] for row in random.Random(0).sample(pool, 16)}

    class WrongOnHardRows(BiasedLM):
        def answer(self, context, choice, doc):
            is_correct = choice.strip() == LABELS[doc["label"]]
            shift = -5 if doc["text"] in hard else 5
            return super().answer(context, choice, doc) + shift * is_correct

    shown = Counter()
    for seed in range(4):
        flags = {"pool": 32, "dev": 32, "subsets": 10, "search_seed": seed}
        for example in toy.score(WrongOnHardRows(), "toy_search", **flags).scores.examples:
            shown[any(f"Note: {text}\n" in example.text for text in hard)] += example.count
    # Half of the pool is hard, and so are half of the examples of the first, uniform prompts.
    assert 0 < shown[True] < 0.4 * shown.total()
