"""Tokenised requests that are hard for a backend that keeps a prefix cache, with true answers."""

import random

import pytest
import torch

from tests.support.models import VOCABULARY

WINDOW = 400


@torch.no_grad()
def logprobs_after(model, ids):
    """The log-probabilities of the token after each of `ids`."""
    return model(torch.tensor([ids])).logits[0].log_softmax(-1)


def hard_cases(model):
    """Lists of requests, by name. No two cases begin alike, so none warms the cache for another."""
    draw = random.Random(0)

    def tokens(count):
        return [draw.randrange(VOCABULARY) for _ in range(count)]

    def questions(choices, rows=4, examples=260):
        prefix = tokens(examples)
        contexts = [prefix + tokens(draw.randint(3, 20)) for _ in range(rows)]
        return [(context, choice) for context in contexts for choice in choices(context)]

    def near_greedy(context):
        best = []
        for _ in range(3):
            best.append(int(logprobs_after(model, context + best)[-1].argmax()))
        other = [(token + 1) % VOCABULARY for token in best]
        return [best, best[:1], [*best[:2], other[2]], [other[0], *best[1:]]]

    cases = {
        "labels": questions(lambda _: [[0], [7], [7]], rows=8),
        "phrases": questions(lambda _: [tokens(draw.randint(1, 4)) for _ in range(4)]),
        "greedy": questions(near_greedy),
        "many next tokens": questions(lambda _: [[token] for token in range(300)], 1, 30),
        "long and short": questions(lambda _: [tokens(90), tokens(2), tokens(1)], rows=2),
        "around the window": [(tokens(WINDOW - 2 + extra), [5, 6]) for extra in (-2, -1, 0, 1, 30)],
        "no context": [([1], tokens(40)), ([1], [9])],
    }
    return {
        name: [((name, str(index)), *pair) for index, pair in enumerate(pairs)]
        for name, pairs in cases.items()
    }


def true_results(model, requests, limit=WINDOW - 1):
    results = []
    for _, context, targets in requests:
        ids = (context + targets)[-limit:]
        rows = logprobs_after(model, ids[:-1])[-len(targets) :]
        value = float(rows[range(len(targets)), targets].sum())
        results.append((value, rows.argmax(-1).tolist() == targets))
    return results


def assert_same(actual, expected):
    assert [value for value, _ in actual] == pytest.approx([v for v, _ in expected], abs=1e-3)
    assert [is_greedy for _, is_greedy in actual] == [is_greedy for _, is_greedy in expected]
