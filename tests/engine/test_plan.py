from array import array

from hypothesis import given
from hypothesis import strategies as st

from lm_eval_icl_select.engine.plan import Request, count_distinct_tokens, plan_rows

tokens = st.lists(st.integers(0, 2), min_size=1, max_size=7)
pairs = st.lists(st.tuples(tokens, tokens), min_size=1, max_size=10)


@given(pairs, st.integers(1, 20))
def test_each_read_sees_exactly_its_own_prompt(pairs, row_length):
    requests = [Request(array("i", context + targets)[:-1], targets) for context, targets in pairs]
    cache, read = [], [[] for _ in pairs]
    for row in plan_rows(requests, row_length):
        keys = cache + list(zip(row.key_depths[len(cache) :], row.tokens, strict=True))
        assert [depth for depth, _ in keys] == row.key_depths
        last = row.key_nodes[-1]
        assert row.trunk == sum(end > last for end in row.key_ends[: len(cache)])
        for node, token, request in row.reads:
            spans = zip(keys, row.key_nodes, row.key_ends, strict=True)
            read[request].append(([key for key, start, end in spans if start <= node < end], token))
        cache = [keys[index] for index in row.keep]

    for (context, targets), actual in zip(pairs, read, strict=True):
        assert actual == [
            (list(enumerate(context + targets[:place])), token)
            for place, token in enumerate(targets)
        ]
    assert cache == []


@given(st.lists(tokens, min_size=1, max_size=10), st.integers(1, 20))
def test_each_distinct_prefix_is_computed_once(sequences, row_length):
    prefixes = {tuple(one[: end + 1]) for one in sequences for end in range(len(one))}
    sequences = [array("i", one) for one in sequences]
    rows = list(plan_rows([Request(one, [0]) for one in sequences], row_length))
    assert sum(len(row.tokens) for row in rows) == len(prefixes)
    assert count_distinct_tokens(sequences) == len(prefixes)
    assert all(len(row.tokens) <= row_length for row in rows)
