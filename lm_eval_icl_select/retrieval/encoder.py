"""Sentence embeddings, cached on disk by content."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select.retrieval import encoder_model
from lm_eval_icl_select.retrieval.embedding_cache import EmbeddingCache

# The most accurate of those in benchmarks/encoders.py, and among the quicker ones.
DEFAULT_RETRIEVAL_ENCODER = "intfloat/e5-small-v2"

# Raise this when the vector that is stored for a text changes.
_CACHE_FORMAT = 1
_STORED_TYPE = "<f2"
_SECONDS_BETWEEN_WRITES = 5
_SECONDS_BEFORE_PROGRESS_BAR = 3


def local_encoder_hash(name: str | None) -> str | None:
    """Return the hash of an encoder's folder, or None if `name` is not a folder."""
    return Encoder(name, None).key if name and Path(name).expanduser().is_dir() else None


class Encoder:
    """A sentence-transformers model, which is loaded only if a text is not in the cache.

    Args:
        name: The model's name on the Hub, or its folder.
        cache_dir: The folder for cached embeddings, or None to store nothing.
        device: The torch device. By default, sentence-transformers chooses one.
    """

    def __init__(self, name: str, cache_dir: Path | None, device: str | None = None) -> None:
        self.name = name
        self._cache_dir = cache_dir
        self._device = device

    @property
    def key(self) -> str:
        """A hash of the model folder's files, or the model's commit on the Hub.

        Raises:
            ModelError: The model cannot be found.
        """
        return self.source.version

    def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """Return a new array with a unit row for each text. Fresh and cached rows are identical.

        Raises:
            ModelError: The model cannot be loaded, or it fails.
        """
        if not len(texts):
            return np.empty((0, 0), np.float32)
        distinct = list(dict.fromkeys(texts))
        vectors = self._cache.read(distinct)
        if missing := [text for text in distinct if text not in vectors]:
            with self._cache.claim(distinct):
                vectors |= self._cache.read(missing)
                vectors |= self._encode([text for text in missing if text not in vectors])
        embeddings = np.array([np.frombuffer(vectors[text], _STORED_TYPE) for text in texts], "f4")
        norms = np.sqrt(np.einsum("ij,ij->i", embeddings, embeddings))
        embeddings /= np.where(norms, norms, 1)[:, None]
        return embeddings

    @functools.cached_property
    def source(self) -> encoder_model.ModelSource:
        """Where the model is, and its version."""
        return encoder_model.locate(self.name, self._device)

    @functools.cached_property
    def _cache(self) -> EmbeddingCache:
        name = f"{digest([_CACHE_FORMAT, self.key])}.sqlite"
        return EmbeddingCache(None if self._cache_dir is None else self._cache_dir / name)

    def _encode(self, texts: Sequence[str]) -> dict[str, bytes]:
        """Run the model, and store the vectors every few seconds and on any interruption."""
        vectors: dict[str, bytes] = {}
        if not texts:
            return vectors
        encoder_model.load(self.source, self._device)  # Its time must not bring up the bar.
        unsaved: dict[str, bytes] = {}
        saved_at = time.monotonic()
        bar = tqdm(
            desc="Embedding", total=len(texts), unit="text", delay=_SECONDS_BEFORE_PROGRESS_BAR
        )
        try:
            for batch, embeddings in encoder_model.encode(self.source, self._device, texts):
                for text, embedding in zip(batch, embeddings.astype(_STORED_TYPE), strict=True):
                    vectors[text] = unsaved[text] = embedding.tobytes()
                bar.update(len(batch))
                if time.monotonic() - saved_at > _SECONDS_BETWEEN_WRITES:
                    self._cache.write(unsaved)
                    unsaved, saved_at = {}, time.monotonic()
        finally:
            bar.close()
            self._cache.write(unsaved)
        return vectors
