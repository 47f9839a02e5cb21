import math
from collections import Counter
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm_eval_icl_select.retrieval import base, coverage
from lm_eval_icl_select.retrieval.bm25 import BM25Retriever
from lm_eval_icl_select.retrieval.coverage import CoverageRetriever
from lm_eval_icl_select.retrieval.words import words, words_and_pairs

both = pytest.mark.parametrize("retriever", [BM25Retriever, CoverageRetriever])


def zipf_texts(count, seed):
    random, ranks = Random(seed), range(1, 200)
    draws = (
        random.choices(ranks, [1 / r for r in ranks], k=random.randrange(14)) for _ in range(count)
    )
    return [" ".join(f"w{rank}" for rank in draw) for draw in draws]


def ngrams(text, longest):
    tokens = text.split()
    sizes = range(1, longest + 1)
    return [tuple(tokens[i : i + n]) for n in sizes for i in range(len(tokens) - n + 1)]


def bm25_weights(documents, longest):
    """Each document's weight for each of its n-grams, in steps of 2^-12."""
    counts = [Counter(ngrams(text, longest)) for text in documents]
    df = Counter(gram for count in counts for gram in count)
    mean = sum(len(text.split()) for text in documents) / len(documents)

    def weight(gram, tf, length):
        idf = math.log(1 + (len(documents) - df[gram] + 0.5) / (df[gram] + 0.5))
        return round(4096 * idf * tf / (tf + 1.5 * (0.25 + 0.75 * length / mean)))

    return [
        Counter({gram: weight(gram, tf, len(text.split())) for gram, tf in count.items()})
        for text, count in zip(documents, counts, strict=True)
    ]


def test_bm25_follows_its_formula():
    documents = zipf_texts(700, seed=0)
    queries = [*zipf_texts(30, seed=1), "w1 w2 w3 w50 " * 1_100]
    weights = bm25_weights(documents, 1)
    for query, found in zip(queries, BM25Retriever(documents).retrieve(queries, 8), strict=True):
        counts = Counter(ngrams(query, 1))
        scores = [sum(n * weight[gram] for gram, n in counts.items()) for weight in weights]
        assert found == sorted(range(700), key=lambda i: -scores[i])[:8]


def test_coverage_follows_the_papers_algorithm(monkeypatch):
    monkeypatch.setattr(coverage, "_KEYS_AT_ONCE", 100)
    documents, queries = zipf_texts(120, seed=0), zipf_texts(25, seed=1)
    weights = bm25_weights(documents, 4)

    def covered(query, chosen):
        grams = set(ngrams(query, 4))
        return sum(max(weights[i][gram] for i in chosen) for gram in grams) if chosen else -1

    retrieved = CoverageRetriever(documents).retrieve(queries, 8)
    for query, found in zip(queries, retrieved, strict=True):
        chosen, cover = [], []
        while len(chosen) < 8:
            rest = [i for i in range(120) if i not in chosen]
            best = max(rest, key=lambda i: covered(query, [*cover, i]))
            if covered(query, [*cover, best]) > covered(query, cover):
                chosen, cover = [*chosen, best], [*cover, best]
            else:
                cover = []
        assert found == sorted(chosen, key=lambda i: (-covered(query, [i]), i))


def test_coverage_finds_a_rare_word_beyond_the_nearest_documents():
    documents = [*["a b c d e"] * 250, *["other"] * 3_000, "z " + "x " * 20]
    assert BM25Retriever(documents).retrieve(["a b c d e z"], 2) == [[0, 1]]
    assert CoverageRetriever(documents).retrieve(["a b c d e z"], 2) == [[0, 3_250]]
    assert CoverageRetriever(documents).retrieve(["a b c d e z"], 2, [{3_250}]) == [[0, 1]]


@both
def test_a_result_does_not_depend_on_the_other_queries(retriever, monkeypatch):
    monkeypatch.setattr(base, "_SCORES_IN_MEMORY", 7 * 600)
    index, queries = retriever(zipf_texts(600, seed=2)), zipf_texts(40, seed=3)
    assert index.retrieve(queries, 5) == [index.retrieve([query], 5)[0] for query in queries]


@both
@given(data=st.data(), k=st.integers(0, 9))
def test_every_query_gets_k_allowed_documents(retriever, data, k):
    texts = st.text("ab ?北京", max_size=8)
    documents, query = data.draw(st.lists(texts, max_size=8)), data.draw(texts)
    excluded = {i for i in range(len(documents)) if data.draw(st.booleans())}
    [found] = retriever(documents).retrieve([query], k, [excluded])
    allowed = set(range(len(documents))) - excluded
    assert len(found) == len(set(found) & allowed) == min(k, len(allowed))


@both
def test_a_query_that_matches_nothing_gets_the_first_documents(retriever):
    found = retriever(zipf_texts(500, seed=0)).retrieve(["", "unknown"], 3, [[], [1]])
    assert found == [[0, 1, 2], [0, 2, 3]]


@both
@pytest.mark.parametrize(
    ("query", "other", "match"),
    [
        ("Who?", "what is it", "who is it"),
        ("7", "add 8", "add 7"),
        ("北京天气", "京剧和北方", "我住在北京"),
        ("ฉันชอบแมว", "รถไฟมาช้า", "แมวนอนอยู่"),
        ("किताब", "कुतुब मीनार", "मेरी किताब"),
        ("STRASSE", "die Gasse", "die Straße"),
        ("😡", "so 🙂", "so😡"),
    ],
)
def test_words_match_in_any_script(retriever, query, other, match):
    assert retriever([other, match]).retrieve([query], 1) == [[1]]


def test_korean_words_match_without_their_particles():
    assert set(words_and_pairs("학교에")) & set(words_and_pairs("학교는")) == {"학교"}


@given(st.text(st.characters(max_codepoint=127)))
def test_the_fast_path_for_ascii_finds_the_same_words(text):
    assert words(f"{text} é") == [*words(text), "é"]


@both
def test_nothing_is_printed_or_logged(retriever, capfd, caplog, recwarn):
    for documents in (["a b", ""], ["", "?"]):
        retriever(documents).retrieve(["a"], 1)
    assert (*capfd.readouterr(), caplog.text, len(recwarn)) == ("", "", "", 0)
