from collections import Counter

import datasets
from hypothesis import given
from hypothesis import strategies as st

from lm_eval_icl_select.core.example import Example
from lm_eval_icl_select.data.paper_splits import PaperSplits
from lm_eval_icl_select.data.rows import SplitTable
from lm_eval_icl_select.data.splits import Sizes


def render(doc):
    return Example(doc["text"], ("a", "b", "c"), doc["label"] if doc["label"] >= 0 else None)


def table(rows, render=render):
    docs = [{"text": str(text), "label": label} for text, label in rows]
    return SplitTable(datasets.Dataset.from_list(docs), ["text"], ["label"], render)


def splits_of(*arguments, **named):
    return PaperSplits(*arguments, **named, sizes=Sizes(1, 1), labels=None)


def ids(rows):
    return [row.example.id for row in rows]


# Few distinct texts, so that repeats are common, also with clashing and hidden labels.
rows = st.lists(st.tuples(st.integers(0, 30), st.integers(-1, 2)), min_size=1, max_size=50)


@given(rows, rows, st.sampled_from([0, 4]), st.booleans(), st.booleans(), st.integers(0, 9))
def test_no_question_is_in_two_sets_or_twice_in_one(
    train, held_out, reserve, balanced, stratified, seed
):
    splits = splits_of(table(train), table(held_out), 6, reserve, balanced)
    drawn = splits.draw(8, 5, seed, stratified)
    everything = [*drawn.pool, *drawn.dev, *splits.test]
    assert len({row["text"] for row in everything}) == len(everything)
    assert all(row["label"] >= 0 for row in everything)
    assert ids(splits.test) == ids(
        splits_of(table(train), table(held_out), 6, reserve, balanced).test
    )


def test_a_test_question_with_its_choices_shuffled_stays_out_of_the_pool():
    def shuffled(choices):
        docs = [{"text": str(index), "choices": choices} for index in range(4)]
        return SplitTable(
            datasets.Dataset.from_list(docs),
            ["choices", "text"],
            [],
            lambda doc: Example(doc["text"], tuple(doc["choices"]), 0),
        )

    splits = splits_of(shuffled(["a", "b"]), shuffled(["b", "a"]), 3, 0, False)
    assert len(splits.draw(4, 0, 42, True).pool) == 1


def test_the_draw_follows_the_seed_and_not_the_order_of_the_rows():
    train = [(f"t{index}", index % 3) for index in range(90)]
    held_out = [(f"h{index}", index % 3) for index in range(30)]
    forward = splits_of(table(train), table(held_out), 20, 15, False)
    backward = splits_of(table(train[::-1]), table(held_out[::-1]), 20, 15, False)
    drawn, other = forward.draw(10, 5, 1, True), backward.draw(10, 5, 1, True)
    assert (ids(drawn.pool), ids(drawn.dev)) == (ids(other.pool), ids(other.dev))
    assert ids(forward.test) == ids(backward.test)
    redrawn = forward.draw(10, 5, 2, True)
    assert set(ids(redrawn.pool)) != set(ids(drawn.pool))
    assert set(ids(redrawn.dev)) != set(ids(drawn.dev))


def test_a_stratified_pool_keeps_the_proportions_and_the_rare_label():
    train = [(index, 0 if index < 700 else 1 if index < 995 else 2) for index in range(1000)]
    pool = splits_of(table(train), table([("h", 0)]), 1, 0, False).draw(21, 0, 42, True).pool
    assert Counter(row["label"] for row in pool) == {0: 14, 1: 6, 2: 1}


def test_only_the_rows_drawn_are_rendered():
    rendered = []
    train = table(
        [(index, index % 3) for index in range(5000)], lambda doc: rendered.append(0) or render(doc)
    )
    splits_of(train, table([("h", 0)]), 1, 0, False).draw(20, 20, 42, True)
    assert 40 <= len(rendered) < 60


def test_near_copies_of_test_rows_are_left_out_of_pool_and_dev_and_counted():
    held_out = [(f"held {index}", index % 3) for index in range(12)]
    train = [(f"own {index}", index % 3) for index in range(12)]
    copies = [(f"Re: {text}.", label) for text, label in held_out[:5]]
    splits = splits_of(table(train + copies), table(held_out), 12, 0, False)
    drawn = splits.draw(8, 20, 42, True)
    assert [row["text"][:3] for row in [*drawn.pool, *drawn.dev]] == ["own"] * 12
    assert drawn.repeats_of_test == 5


def test_a_reserved_dev_row_that_copies_a_test_row_leaves_dev_and_not_test():
    splits = splits_of(table([("own", 0)]), table([("Tide.", 0), ("tide", 0)]), 1, 1, False)
    drawn = splits.draw(1, 1, 42, True)
    assert (len(splits.test), drawn.dev, drawn.repeats_of_test) == (1, [], 1)


def test_with_more_labels_than_rows_common_labels_are_drawn_more_often():
    train = [(index, 0 if index < 10 else 1 if index < 20 else 2) for index in range(100)]
    splits = splits_of(table(train), table([("h", 0)]), 1, 0, False)
    counts = Counter(splits.draw(1, 0, seed, True).pool[0]["label"] for seed in range(100))
    assert 70 <= counts[2] <= 90
    assert min(counts[0], counts[1]) > 0
