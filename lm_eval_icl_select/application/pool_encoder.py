"""The encoder of a prompt file. The pool's embeddings are stored, so it runs only on new rows."""

from __future__ import annotations

import base64
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lm_eval_icl_select.application.prompt_file import StoredEncoder
from lm_eval_icl_select.errors import ModelError, UsageError
from lm_eval_icl_select.retrieval.cosines import on_grid
from lm_eval_icl_select.retrieval.encoder import Encoder, local_encoder_hash
from lm_eval_icl_select.retrieval.encoder_model import ModelSource

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
# Retrievers round embeddings to a grid, all of whose points this type holds exactly.
_STORED_TYPE = "<f2"


def stored_encoder(encoder: Encoder, documents: Sequence[str]) -> StoredEncoder:
    """Return the encoder's name and version, with its embeddings of `documents`."""
    location, version = encoder.source
    is_folder = Path(location).is_absolute()
    embeddings = on_grid(encoder.embed(documents)).astype(_STORED_TYPE)
    return StoredEncoder(
        name=Path(location).name if is_folder else location,
        is_folder=is_folder,
        version=version,
        dimensions=embeddings.shape[1],
        embeddings=base64.b64encode(embeddings.tobytes()).decode(),
    )


class PoolEncoder(Encoder):
    """The stored version of an encoder, which is loaded when the first new text is embedded.

    Args:
        stored: The file's record of the encoder.
        documents: The texts whose embeddings it holds.
        given: The encoder itself, or its folder, or None to take it from the Hub.
    """

    def __init__(
        self, stored: StoredEncoder, documents: Sequence[str], given: Encoder | str | Path | None
    ) -> None:
        super().__init__(stored.name, cache_dir=None)
        if isinstance(given, Encoder):
            self._embed_new = given.embed
        else:
            self.source, self._embed_new = _source(stored, given), super().embed
        vectors = np.frombuffer(base64.b64decode(stored.embeddings), _STORED_TYPE)
        self._dimensions = stored.dimensions
        self._known = dict(zip(documents, vectors.reshape(-1, stored.dimensions), strict=True))

    def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        new = [text for text in texts if text not in self._known]
        vectors = dict(zip(new, self._embed_new(new), strict=True))
        if any(len(vector) != self._dimensions for vector in vectors.values()):
            raise ModelError(f"The encoder {self.name} did not embed this pool. Export it again.")
        return np.array([vectors.get(text, self._known.get(text)) for text in texts], np.float32)


def _source(stored: StoredEncoder, folder: str | Path | None) -> ModelSource:
    """Return where the encoder is. Only the caller can name a folder, and never the file."""
    if not stored.is_folder:
        if folder is not None:
            raise UsageError(f"This prompt takes {stored.name} from the Hub. Leave out `encoder`.")
        if not _HUB_NAME.fullmatch(stored.name) or Path(stored.name).exists():
            raise UsageError(
                f"The prompt file's encoder must come from the Hub, but {stored.name!r} is a "
                "local path. Run from another folder, or export the prompt again."
            )
        return ModelSource(stored.name, stored.version)
    if folder is None or local_encoder_hash(str(folder)) != stored.version:
        cause = f"{folder} does not hold" if folder else "This prompt needs"
        raise UsageError(
            f"{cause} the files of the local encoder {stored.name!r}, which embedded the pool. "
            "Give an unchanged copy of its folder, as in load_prompt(path, encoder=FOLDER)."
        )
    return ModelSource(str(Path(folder).expanduser().resolve()), stored.version)
