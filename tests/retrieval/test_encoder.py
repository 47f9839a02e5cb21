import shutil
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

import lm_eval_icl_select
from lm_eval_icl_select.errors import ModelError
from lm_eval_icl_select.retrieval import encoder_model
from lm_eval_icl_select.retrieval.dpp import DppRetriever
from lm_eval_icl_select.retrieval.encoder import Encoder
from lm_eval_icl_select.retrieval.knn import KnnRetriever

TEXTS = ["a cat", "the dog barks", "a cow", "rain falls on the plain all day", "no"]


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "embeddings"


@pytest.fixture
def encoded(monkeypatch):
    """The texts that the model has been run on."""
    texts, encode = [], encoder_model.encode

    def recording(*arguments):
        for batch, vectors in encode(*arguments):
            texts.extend(batch)
            yield batch, vectors

    monkeypatch.setattr(encoder_model, "encode", recording)
    return texts


def test_embeddings_are_the_models_with_its_default_prompt(tiny_encoder, tmp_path):
    model = SentenceTransformer(tiny_encoder, prompts={"p": "look: "}, default_prompt_name="p")
    model.save(str(tmp_path / "prompted"), create_model_card=False)
    embeddings = Encoder(str(tmp_path / "prompted"), None).embed(TEXTS)
    assert embeddings.dtype == np.float32
    assert embeddings == pytest.approx(model.encode(TEXTS, normalize_embeddings=True), abs=1e-3)


def test_an_embedding_does_not_depend_on_its_batch(tiny_encoder):
    encoder, texts = Encoder(tiny_encoder, None), [*TEXTS, "", "lone \ud83d", "long " * 900, "no"]
    together = encoder.embed(texts)
    assert (together == np.concatenate([encoder.embed([text]) for text in texts])).all()
    assert np.linalg.norm(together, axis=1) == pytest.approx(1)


@pytest.mark.parametrize("retriever", [KnnRetriever, DppRetriever])
def test_a_text_is_nearest_to_itself_and_nothing_may_be_empty(retriever, tiny_encoder):
    encoder = Encoder(tiny_encoder, None)
    assert retriever(TEXTS, encoder).retrieve(TEXTS, 1) == [[0], [1], [2], [3], [4]]
    assert retriever(TEXTS, encoder).retrieve([], 1) == []
    assert retriever([], encoder).retrieve(["a"], 1) == [[]]


def test_added_texts_cost_only_themselves(tiny_encoder, cache, encoded):
    fresh = Encoder(tiny_encoder, cache).embed(TEXTS[:3])
    assert (Encoder(tiny_encoder, cache).embed(TEXTS)[:3] == fresh).all()
    assert sorted(encoded) == sorted(TEXTS)


def test_another_process_reads_the_cache_without_a_model_library(tiny_encoder, cache):
    Encoder(tiny_encoder, cache).embed(TEXTS)
    code = (
        "import pathlib, sys\n"
        "from lm_eval_icl_select.retrieval import bm25, coverage, dpp, encoder, knn, votek\n"
        f"encoder.Encoder({tiny_encoder!r}, pathlib.Path({str(cache)!r})).embed({TEXTS})\n"
        "assert not {'torch', 'transformers', 'sklearn', 'lm_eval', 'datasets'} & set(sys.modules)"
    )
    root = Path(lm_eval_icl_select.__file__).parents[1]
    subprocess.run([sys.executable, "-c", code], cwd=root, check=True)


def test_changed_weights_are_not_served_old_vectors(tiny_encoder, cache, tmp_path):
    folder = str(shutil.copytree(tiny_encoder, tmp_path / "copy"))
    before = Encoder(folder, cache)
    old = before.embed(TEXTS)
    assert before.key == Encoder(tiny_encoder, None).key
    model = SentenceTransformer(tiny_encoder)[0].auto_model
    model.embeddings.word_embeddings.weight.data *= -1
    model.save_pretrained(folder)
    assert Encoder(folder, cache).key != before.key
    assert not np.allclose(Encoder(folder, cache).embed(TEXTS), old, atol=0.01)


def test_a_hub_name_is_keyed_by_its_downloaded_commit(tmp_path, monkeypatch):
    monkeypatch.setenv("SENTENCE_TRANSFORMERS_HOME", str(tmp_path))
    repository = tmp_path / "models--sentence-transformers--tiny"
    (repository / "refs").mkdir(parents=True)
    for commit in ("a" * 40, "b" * 40):
        (repository / "refs" / "main").write_text(commit)
        (repository / "snapshots" / commit).mkdir(parents=True)
        (repository / "snapshots" / commit / "modules.json").touch()
        assert (
            Encoder("tiny", None).key == Encoder("sentence-transformers/tiny", None).key == commit
        )


def test_an_interrupted_encoding_keeps_what_it_finished(tiny_encoder, cache, encoded, monkeypatch):
    encode = encoder_model.encode

    def interrupted(*arguments):
        yield next(encode(*arguments))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(encoder_model, "encode", interrupted)
        Encoder(tiny_encoder, cache).embed(TEXTS)
    assert 0 < len(encoded) < len(TEXTS)
    Encoder(tiny_encoder, cache).embed(TEXTS)
    assert sorted(encoded) == sorted(TEXTS)


def test_concurrent_users_of_a_cache_do_the_work_once(tiny_encoder, cache, encoded, monkeypatch):
    encode = encoder_model.encode
    monkeypatch.setattr(encoder_model, "encode", lambda *a: time.sleep(0.1) or encode(*a))
    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(lambda _: Encoder(tiny_encoder, cache).embed(TEXTS), range(3)))
    assert sorted(encoded) == sorted(TEXTS)
    assert all((result == results[0]).all() for result in results)


def change_vectors(file):
    with closing(sqlite3.connect(file)) as database, database:
        database.execute("UPDATE embeddings SET vector = zeroblob(32)")


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.write_bytes(b"not a database" * 100),
        lambda file: file.write_bytes(file.read_bytes()[:5_000]),
        change_vectors,
    ],
)
def test_a_damaged_cache_is_rebuilt(damage, tiny_encoder, cache, encoded):
    expected = Encoder(tiny_encoder, cache).embed(TEXTS)
    damage(next(cache.glob("*.sqlite")))
    for _ in range(2):
        assert (Encoder(tiny_encoder, cache).embed(TEXTS) == expected).all()
    assert sorted(encoded) == sorted(TEXTS * 2)


def test_an_unwritable_cache_warns_once_and_still_works(tiny_encoder, cache, caplog):
    cache.write_text("A file is in the way of the folder.")
    expected = Encoder(tiny_encoder, None).embed(TEXTS)
    for _ in range(2):
        assert (Encoder(tiny_encoder, cache).embed(TEXTS) == expected).all()
    assert caplog.text.count("Cannot store embeddings") == 1


@pytest.mark.parametrize("exists", [True, False])
def test_an_encoder_that_cannot_be_loaded_is_named(exists, tmp_path):
    if exists:
        (tmp_path / "broken").mkdir()
    with pytest.raises(ModelError, match=r"load the encoder .*broken.*--encoder.*icl_encoder"):
        Encoder(str(tmp_path / "broken"), None).embed(TEXTS)


def test_a_token_in_the_librarys_error_is_masked(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("401 for the token open-sesame")

    monkeypatch.setenv("HF_TOKEN", "open-sesame")
    monkeypatch.setattr(encoder_model, "_sentence_transformer", refuse)
    with pytest.raises(ModelError, match=r"401 for the token \*\*\*"):
        Encoder(str(tmp_path), None).embed(TEXTS)
