from array import array

from hypothesis import given
from hypothesis import strategies as st

from lm_eval_icl_select.engine.plan import TokenRequest, count_distinct_tokens, plan_batches

tokens = st.lists(st.integers(0, 2), min_size=1, max_size=7)
pairs = st.lists(st.tuples(tokens, tokens), min_size=1, max_size=10)


@given(pairs, st.integers(1, 20))
def test_each_read_sees_exactly_its_own_prompt(pairs, max_batch_tokens):
    requests = [
        TokenRequest(array("i", context + targets)[:-1], targets) for context, targets in pairs
    ]
    cache, read = [], [[] for _ in pairs]
    for batch in plan_batches(requests, max_batch_tokens):
        keys = cache + list(zip(batch.key_depths[len(cache) :], batch.tokens, strict=True))
        assert [depth for depth, _ in keys] == batch.key_depths
        last = batch.key_nodes[-1]
        assert batch.prefix_len == sum(end > last for end in batch.key_ends[: len(cache)])
        for node, token, request in batch.reads:
            spans = zip(keys, batch.key_nodes, batch.key_ends, strict=True)
            read[request].append(([key for key, start, end in spans if start <= node < end], token))
        cache = [keys[index] for index in batch.keep]

    for (context, targets), actual in zip(pairs, read, strict=True):
        assert actual == [
            (list(enumerate(context + targets[:position])), token)
            for position, token in enumerate(targets)
        ]
    assert cache == []


@given(st.lists(tokens, min_size=1, max_size=10), st.integers(1, 20))
def test_each_distinct_prefix_is_computed_once(sequences, max_batch_tokens):
    prefixes = {
        tuple(sequence[: end + 1]) for sequence in sequences for end in range(len(sequence))
    }
    sequences = [array("i", sequence) for sequence in sequences]
    rows = list(
        plan_batches([TokenRequest(sequence, [0]) for sequence in sequences], max_batch_tokens)
    )
    assert sum(len(batch.tokens) for batch in rows) == len(prefixes)
    assert count_distinct_tokens(sequences) == len(prefixes)
    assert all(len(batch.tokens) <= max_batch_tokens for batch in rows)
