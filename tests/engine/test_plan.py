from array import array

from hypothesis import given
from hypothesis import strategies as st

from lm_eval_icl_select.engine.plan import RequestGroup, count_planned_tokens, plan_batches

tokens = st.lists(st.integers(0, 2), min_size=1, max_size=7)
questions = st.lists(
    st.tuples(tokens, st.lists(tokens, min_size=1, max_size=4)), min_size=1, max_size=6
)


def as_groups(questions):
    return [
        RequestGroup(array("i", context), tuple(map(tuple, choices)))
        for context, choices in questions
    ]


@given(questions, st.integers(1, 20))
def test_each_read_sees_exactly_its_own_prompt(questions, max_batch_tokens):
    pairs = [(context, targets) for context, choices in questions for targets in choices]
    cache, read = [], [[] for _ in pairs]
    for batch in plan_batches(as_groups(questions), max_batch_tokens):
        keys = cache + list(zip(batch.key_depths[len(cache) :], batch.tokens, strict=True))
        assert [depth for depth, _ in keys] == batch.key_depths
        last = batch.key_nodes[-1]
        assert batch.prefix_len == sum(end > last for end in batch.key_ends[: len(cache)])
        for node, token, request in batch.reads.T:
            spans = zip(keys, batch.key_nodes, batch.key_ends, strict=True)
            read[request].append(([key for key, start, end in spans if start <= node < end], token))
        cache = [keys[index] for index in batch.keep]

    for (context, targets), actual in zip(pairs, read, strict=True):
        assert actual == [
            (list(enumerate(context + targets[:position])), token)
            for position, token in enumerate(targets)
        ]
    assert cache == []


@given(questions, st.integers(1, 20))
def test_each_distinct_prefix_is_computed_once(questions, max_batch_tokens):
    # As in real prompts, each question is asked once and ends in a token of the template's own.
    questions = list({(*context, 9): choices for context, choices in questions}.items())
    inputs = [(*context, *targets[:-1]) for context, choices in questions for targets in choices]
    prefixes = {sequence[: end + 1] for sequence in inputs for end in range(len(sequence))}
    batches = list(plan_batches(as_groups(questions), max_batch_tokens))
    assert sum(len(batch.tokens) for batch in batches) == len(prefixes)
    assert count_planned_tokens(as_groups(questions)) == len(prefixes)
    assert all(len(batch.tokens) <= max_batch_tokens for batch in batches)
