"""Finding the encoder that a score file was made with."""

from __future__ import annotations

from lm_eval_icl_select.retrieval.encoder import local_encoder_hash
from lm_eval_icl_select.storage.flags_file import encoders_named
from lm_eval_icl_select.storage.score_file import ScoreFile
from lm_eval_icl_select.storage.store import Store


def stored_encoder(store: Store, scores: ScoreFile) -> str | None:
    """Return the `--encoder` value of the file, or the last one used if the file has none.

    Of several folders with the same name, the one that has the file's hash is taken.
    """
    made = scores.made
    names = encoders_named(store.flags_path(scores.identity, scores.template_name), made.encoder)
    if made.encoder_hash and len(names) > 1:
        names.sort(key=lambda name: local_encoder_hash(name) != made.encoder_hash)
    return next(iter(names), made.encoder)
