"""Finding, loading and running a sentence-transformers model."""

from __future__ import annotations

import functools
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from huggingface_hub import try_to_load_from_cache
from numpy.typing import NDArray

from lm_eval_icl_select._util.hashing import digest, sha256_of_file
from lm_eval_icl_select._util.redaction import redact, without_url_credentials
from lm_eval_icl_select.errors import ModelError

_BATCH_TOKENS_ON_CPU = 256
_BATCH_TOKENS_ON_ACCELERATOR = 8_192
_TEXTS_TOKENISED_AT_ONCE = 512


class ModelSource(NamedTuple):
    """Where a model is, and which version of it."""

    location: str
    """A folder, or a repository on the Hub."""
    version: str
    """A hash of the folder's files, or a commit."""


def locate(name: str, device: str | None) -> ModelSource:
    """Return a model's source. The model is loaded only if it has to be downloaded.

    A name on the Hub means the commit that was last downloaded, so this needs no network.
    """
    with _model_errors("load", name):
        if (folder := Path(name).expanduser()).is_dir():
            return ModelSource(str(folder.resolve()), _hash_files(folder))
        if name.startswith((".", "/", "~")):
            raise FileNotFoundError("there is no such folder")
        if not (source := _downloaded(name)):
            _sentence_transformer(name, None, device)
            source = _downloaded(name)
        if not source:
            raise FileNotFoundError("it is neither a folder nor in the Hub's cache")
        return source


@functools.lru_cache(maxsize=2)
def load(source: ModelSource, device: str | None) -> Any:
    """Return the model at exactly this version."""
    revision = None if Path(source.location).is_dir() else source.version
    with _model_errors("load", source.location):
        return _sentence_transformer(source.location, revision, device)


def encode(
    source: ModelSource, device: str | None, texts: Sequence[str]
) -> Iterator[tuple[Sequence[str], NDArray[np.float32]]]:
    """Yield batches of `texts` with their unit embeddings.

    Rounding errors depend on a batch's shape. So a batch holds texts of one length in tokens,
    and is filled up to a size that depends only on that length.
    """
    model = load(source, device)
    on_cpu = model.device.type == "cpu"
    batch_tokens = _BATCH_TOKENS_ON_CPU if on_cpu else _BATCH_TOKENS_ON_ACCELERATOR
    with _model_errors("run", source.location):
        for length, group in _by_length(model, texts).items():
            size = -(-batch_tokens // max(length, 1))
            for start in range(0, len(group), size):
                batch = group[start : start + size]
                # A text with no tokens cannot be run by itself, so a full stop stands in.
                inputs = [_valid_unicode(text) if length else "." for text in batch]
                inputs += inputs[:1] * (size - len(batch))
                vectors = model.encode(
                    inputs, batch_size=size, normalize_embeddings=True, show_progress_bar=False
                )
                if not np.isfinite(vectors).all():
                    raise ValueError("its embeddings hold NaN or infinity")
                yield batch, vectors[: len(batch)]


def _by_length(model: Any, texts: Sequence[str]) -> dict[int, list[str]]:
    """Group texts by their number of tokens, with the model's default prompt."""
    prompt = model.prompts.get(model.default_prompt_name) or ""
    tokenise = getattr(model, "preprocess", None) or model.tokenize  # Its name in older releases.
    groups = defaultdict(list)
    for start in range(0, len(texts), _TEXTS_TOKENISED_AT_ONCE):
        batch = texts[start : start + _TEXTS_TOKENISED_AT_ONCE]
        mask = tokenise([prompt + _valid_unicode(text) for text in batch]).get("attention_mask")
        # A model of static word vectors has no mask, and pads nothing.
        lengths = [1] * len(batch) if mask is None else mask.sum(dim=1).tolist()
        for text, length in zip(batch, lengths, strict=True):
            groups[int(length)].append(text)
    return groups


def _valid_unicode(text: str) -> str:
    """Replace lone surrogates, which JSON allows and tokenizers refuse."""
    return text.encode(errors="replace").decode()


def _sentence_transformer(name: str, revision: str | None, device: str | None) -> Any:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(name, revision=revision, device=device, trust_remote_code=False)


def _downloaded(name: str) -> ModelSource | None:
    cache = os.environ.get("SENTENCE_TRANSFORMERS_HOME")
    # sentence-transformers takes a name without an owner to be one of its own.
    for repository in [name] if "/" in name else [f"sentence-transformers/{name}", name]:
        for file in ("modules.json", "config.json", "adapter_config.json"):
            with suppress(ValueError):  # Raised for a name that cannot be a Hub id.
                if isinstance(path := try_to_load_from_cache(repository, file, cache), str):
                    return ModelSource(repository, Path(path).parent.name)
    return None


def _hash_files(folder: Path) -> str:
    """Hash every visible file, since the tokenizer and the pooling matter as the weights do."""
    hashes = {}
    for file in folder.rglob("*"):
        name = file.relative_to(folder)
        if file.is_file() and not any(part.startswith(".") for part in name.parts):
            status = file.stat()
            version = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            hashes[name.as_posix()] = _hash_file(file.resolve(), version)
    return digest(hashes)


@functools.cache
def _hash_file(file: Path, _version: tuple[int, ...]) -> str:
    """Hash a file. `_version` is only part of the cache key, so a changed file is read again."""
    return sha256_of_file(file)


@contextmanager
def _model_errors(action: str, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = redact(str(error).strip() or type(error).__name__, {"pretrained": name})
        raise ModelError(
            f"Cannot {action} the encoder {without_url_credentials(name)}: "
            f"{cause.splitlines()[0].rstrip('.')}. Name another sentence-transformers model with "
            "--encoder, or with icl_encoder under lm_eval."
        ) from None  # The original message may hold a token.
