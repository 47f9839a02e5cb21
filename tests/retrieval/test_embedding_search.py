from fractions import Fraction

import numpy as np
import pytest

from lm_eval_icl_select.retrieval import base
from lm_eval_icl_select.retrieval.cosines import on_grid
from lm_eval_icl_select.retrieval.dpp import TRADE_OFF, DppRetriever
from lm_eval_icl_select.retrieval.knn import KnnRetriever
from lm_eval_icl_select.retrieval.votek import discounted_votes, neighbour_count

both = pytest.mark.parametrize("retriever", [KnnRetriever, DppRetriever])


class SeededEncoder:
    """Embeds the text "7" as the random unit vector of seed 7."""

    def __init__(self, dimensions=32):
        self.dimensions = dimensions

    def embed(self, texts):
        rows = [np.random.default_rng(int(text)).normal(size=self.dimensions) for text in texts]
        return np.array([row / np.linalg.norm(row) for row in rows], np.float32)

    def cosines(self, first, second):
        return on_grid(self.embed(first)).astype(float) @ on_grid(self.embed(second)).T


def numbers(start, stop):
    return [str(number) for number in range(start, stop)]


def test_knn_finds_the_highest_cosines():
    encoder, documents, queries = SeededEncoder(), numbers(0, 700), numbers(690, 720)
    found = KnnRetriever(documents, encoder).retrieve(queries, 8)
    cosines = encoder.embed(queries) @ encoder.embed(documents).T
    best = -np.sort(-cosines)[:, :8]
    assert np.take_along_axis(cosines, np.array(found), 1) == pytest.approx(best, abs=1e-3)
    assert found == np.argsort(-encoder.cosines(queries, documents), kind="stable")[:, :8].tolist()


def test_float32_cosines_are_exact_in_any_batch():
    vectors = on_grid(SeededEncoder(384).embed(numbers(0, 50)))
    exact = vectors.astype(float) @ vectors.astype(float).T
    assert (np.array([*base.matrix_product_rows(vectors, vectors)]) == exact).all()
    assert (next(base.matrix_product_rows(vectors[:1], vectors)) == exact[0]).all()


def test_dpp_greedily_maximises_the_determinant():
    encoder, documents, queries = SeededEncoder(12), numbers(0, 300), numbers(300, 310)
    similarity = (1 + encoder.cosines(documents, documents)) / 2
    trade_off = TRADE_OFF * (1 - encoder.cosines(documents, documents).mean())
    expected = []
    for relevance in (1 + encoder.cosines(queries, documents)) / 2:
        quality = np.exp(relevance / (2 * trade_off))
        kernel = quality[:, None] * similarity * quality
        candidates, chosen = np.argsort(-relevance)[:100].tolist(), []
        for _ in range(6):
            sets = [[*chosen, i] for i in candidates if i not in chosen]
            chosen = sets[np.argmax([np.linalg.det(kernel[np.ix_(s, s)]) for s in sets])]
        expected.append([i for i in candidates if i in chosen])
    assert DppRetriever(documents, encoder).retrieve(queries, 6) == expected
    assert KnnRetriever(documents, encoder).retrieve(queries, 6) != expected


def test_dpp_heeds_the_query_as_much_when_embeddings_lie_in_a_narrow_cone():
    class NarrowEncoder(SeededEncoder):
        def embed(self, texts):
            return np.float32(np.c_[0.4 * super().embed(texts), np.full(len(texts), 0.84**0.5)])

    def nearest_kept(encoder):
        documents, queries = numbers(0, 300), numbers(300, 330)
        nearest = KnnRetriever(documents, encoder).retrieve(queries, 8)
        diverse = DppRetriever(documents, encoder).retrieve(queries, 8)
        return np.mean([len({*a} & {*b}) for a, b in zip(nearest, diverse, strict=True)])

    assert nearest_kept(NarrowEncoder(12)) == pytest.approx(
        nearest_kept(SeededEncoder(12)), abs=0.3
    )


def test_ties_go_to_the_lower_index_and_dpp_skips_copies():
    documents = ["2", "1", "1", "3", "1"]
    assert KnnRetriever(documents, SeededEncoder()).retrieve(["1"], 3) == [[1, 2, 4]]
    [diverse] = DppRetriever(documents, SeededEncoder()).retrieve(["1"], 3)
    assert (diverse[0], sorted(diverse)) == (1, [0, 1, 3])


@both
@pytest.mark.parametrize("k", [0, 8, 130, 400])
def test_k_allowed_documents_come_nearest_first_even_beyond_the_rank(retriever, k):
    encoder, documents = SeededEncoder(4), numbers(0, 300)
    [found] = retriever(documents, encoder).retrieve(["5"], k, [{5, 6}])
    assert len(found) == len(set(found) - {5, 6}) == min(k, 298)
    assert (np.diff(encoder.cosines(["5"], documents)[0, found]) <= 0).all()


@both
def test_a_result_does_not_depend_on_the_other_queries(retriever, monkeypatch):
    monkeypatch.setattr(base, "_SCORES_IN_MEMORY", 7 * 600)
    index, queries = retriever(numbers(0, 600), SeededEncoder()), numbers(590, 620)
    assert index.retrieve(queries, 5) == [index.retrieve([query], 5)[0] for query in queries]


@pytest.mark.parametrize("count", [1, 2, 5, 100])
def test_votes_give_the_greedy_order(count):
    encoder, rows = SeededEncoder(6), numbers(0, count)
    cosines = encoder.cosines(rows, rows) - 9 * np.eye(count)
    neighbours = np.argsort(-cosines, kind="stable")[:, : neighbour_count(count)].tolist()
    voters = [[v for v in range(count) if u in neighbours[v]] for u in range(count)]
    chosen = []

    def votes(row):
        served = [sum(u in chosen for u in neighbours[v]) for v in voters[row] if v not in chosen]
        return sum(Fraction(1, 10**times) for times in served)

    while len(chosen) < count:
        chosen.append(max((row for row in range(count) if row not in chosen), key=votes))
    scores = discounted_votes(encoder.embed(rows))
    assert len(set(scores)) == count
    assert np.argsort(scores)[::-1].tolist() == chosen


def test_identical_rows_get_distinct_votes():
    assert len(set(discounted_votes(np.ones((50, 3))))) == 50
