"""CPU time and peak memory to index generated documents and retrieve for many queries.

Words follow Zipf's law, so common words are in most documents. The encoder is left out: the
embeddings are random unit vectors. Each case runs in a new process, and its peak memory includes
the texts or embeddings and the imports. Set OMP_NUM_THREADS=1 so that no idle thread is counted.
"""

from __future__ import annotations

import argparse
import multiprocessing
import resource
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor

import bm25s
import numpy as np
from numpy.typing import NDArray

from lm_eval_icl_select.retrieval.base import Retriever
from lm_eval_icl_select.retrieval.bm25 import BM25Retriever
from lm_eval_icl_select.retrieval.coverage import CoverageRetriever
from lm_eval_icl_select.retrieval.dpp import DppRetriever
from lm_eval_icl_select.retrieval.encoder import Encoder
from lm_eval_icl_select.retrieval.knn import KnnRetriever
from lm_eval_icl_select.retrieval.votek import discounted_votes

K = 8
DIMENSIONS = 384
VOCABULARY = 30_000
VOTEK_ROWS = 20_000
Search = Callable[[list[str]], object]


class RandomEncoder(Encoder):
    def __init__(self) -> None:
        super().__init__("random", None)
        self._random = np.random.default_rng(0)

    def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        vectors = self._random.standard_normal((len(texts), DIMENSIONS), np.float32)
        vectors /= np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None]
        return vectors


def generate(count: int, length: int, seed: int) -> list[str]:
    random = np.random.default_rng(seed)
    words = np.array([f"w{rank}" for rank in range(VOCABULARY)], object)
    zipf = np.cumsum(1 / np.arange(1, VOCABULARY + 1))
    ranks = (np.searchsorted(zipf, random.random(length) * zipf[-1]) for _ in range(count))
    return [" ".join(words[row]) + "." for row in ranks]


def stock_bm25s(documents: list[str]) -> Search:
    index = bm25s.BM25()
    index.index(bm25s.tokenize(documents, stopwords=None, show_progress=False), show_progress=False)
    return lambda queries: index.retrieve(
        bm25s.tokenize(queries, stopwords=None, show_progress=False), k=K, show_progress=False
    )


def semantic_search(documents: list[str]) -> Search:
    from sentence_transformers import util

    encoder = RandomEncoder()
    corpus = encoder.embed(documents)
    return lambda queries: util.semantic_search(
        encoder.embed(queries), corpus, top_k=K, score_function=util.dot_score
    )


def build(method: str, documents: list[str]) -> Search:
    if method == "bm25s":
        return stock_bm25s(documents)
    if method == "semantic_search":
        return semantic_search(documents)
    if method == "votek":
        return lambda _: discounted_votes(RandomEncoder().embed(documents[:VOTEK_ROWS]))
    builders: dict[str, Callable[[], Retriever]] = {
        "bm25": lambda: BM25Retriever(documents),
        "coverage": lambda: CoverageRetriever(documents),
        "knn": lambda: KnnRetriever(documents, RandomEncoder()),
        "dpp": lambda: DppRetriever(documents, RandomEncoder()),
    }
    retriever = builders[method]()
    return lambda queries: retriever.retrieve(queries, K)


def measure(case: str, document_count: int, query_count: int) -> str:
    method, _, length = case.partition(":")
    documents = generate(document_count, int(length or 1), seed=0)
    queries = generate(query_count, int(length or 1), seed=1)
    if method == "semantic_search":
        import sentence_transformers  # noqa: F401  # Before the clock starts.
    start = time.process_time()
    search = build(method, documents)
    built = time.process_time()
    search(queries)
    end = time.process_time()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return f"| {case} | {built - start:.1f} | {end - built:.1f} | {end - start:.1f} | {peak:.0f} |"


def single_query_milliseconds(length: int) -> float:
    retriever = BM25Retriever(generate(10_000, length, seed=0))
    queries = generate(500, length, seed=1)
    start = time.process_time()
    for query in queries:
        retriever.retrieve([query], K)
    return 1000 * (time.process_time() - start) / len(queries)


def main() -> None:
    lexical = [f"{name}:{words}" for name in ("bm25", "bm25s", "coverage") for words in (12, 150)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases",
        nargs="*",
        default=[*lexical, "knn", "semantic_search", "dpp", "votek", "single"],
        help="a method, then for one that matches words a colon and the words in each text",
    )
    parser.add_argument("--documents", type=int, default=100_000)
    parser.add_argument("--queries", type=int, default=10_000)
    args = parser.parse_args()

    print("| Case | Index, CPU s | Queries, CPU s | Total | Peak MiB |\n|---|--:|--:|--:|--:|")
    for case in (case for case in args.cases if case != "single"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(process.submit(measure, case, args.documents, args.queries).result(), flush=True)
    for length in (12, 150) if "single" in args.cases else ():
        milliseconds = single_query_milliseconds(length)
        print(f"One bm25 query of {length} words, 10,000 documents: {milliseconds:.2f} ms")


if __name__ == "__main__":
    main()
