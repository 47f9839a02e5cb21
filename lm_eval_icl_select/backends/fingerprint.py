"""Identifying the model that a loaded backend holds, without using the network."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from lm_eval.api.model import LM

from lm_eval_icl_select._util.hashing import digest, sha256_of_file
from lm_eval_icl_select._util.redaction import without_url_credentials
from lm_eval_icl_select.backends.info import backend_info
from lm_eval_icl_select.core.identity import ModelIdentity, Weights

# In the order that transformers prefers them. The first pattern with a match is used.
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin", "*.safetensors", "adapter_model.bin")
_NAMING_ARGUMENTS = ("pretrained", "model", "model_path", "model_id", "path", "load", "base_url")


def identify(lm: LM, model_args: Mapping[str, Any]) -> ModelIdentity:
    """Return the model's name and the hashes of its weights.

    `model_args` supplies the name when the backend keeps no record of it.
    """
    backend = backend_info(lm)
    arguments = backend.arguments
    if any(isinstance(arguments.get(name), str) for name in ("pretrained", "model")):
        model_args = {k: v for k, v in model_args.items() if k not in _NAMING_ARGUMENTS}
    arguments = {**model_args, **arguments}
    sources = (arguments.get(name) for name in _NAMING_ARGUMENTS)
    source = next((value for value in sources if isinstance(value, str)), None)
    revision = None if arguments.get("revision") in (None, "main") else str(arguments["revision"])
    lora = getattr(getattr(lm, "lora_request", None), "lora_path", None)
    adapter = arguments.get("peft") or arguments.get("delta") or lora

    if backend.in_memory_name:
        # Passed as an object, it may have been trained since it left its files.
        source, files = backend.in_memory_name, None
    elif source is None or (backend.is_server and not Path(source).is_dir()):
        files = None  # A server's weights need not be the cached ones of that name.
    else:
        files = _hash_weights([source, adapter] if adapter else [source], revision, arguments)
    weights = Weights(
        files=files,
        # Adding delta weights rounds, so there the signs do depend on the dtype.
        signs=None if arguments.get("delta") else backend.hash_loaded_weights(signs_only=True),
        revision=revision,
        adapter=public_name(adapter, has_hash=bool(files)) if adapter else adapter,
    )
    name = public_name(source or type(lm).__name__, has_hash=bool(files or weights.signs))
    return ModelIdentity(name=name, weights=weights)


def hash_folder(source: str) -> str | None:
    """Return a hash of the weights in a local folder, or None for a name on the Hub."""
    return _hash_weights([source], None, {}) if Path(source).is_dir() else None


def public_name(source: str, has_hash: bool) -> str:
    """Return a name that is safe to store: a URL without credentials, or a folder's last part.

    A local path means nothing on another machine, so it is dropped if a hash identifies the model.
    """
    if has_hash and Path(source).expanduser().exists():
        return Path(source).expanduser().resolve().name
    return without_url_credentials(source)


def _hash_weights(sources: list[str], revision: str | None, args: dict[str, Any]) -> str | None:
    hashes = []
    for source in sources:
        folder = _folder_of(source, revision, args)
        patterns = [args["gguf_file"]] if args.get("gguf_file") else _WEIGHT_FILES
        matches = (sorted(folder.glob(pattern)) for pattern in patterns) if folder else ()
        files = next(filter(None, matches), None)
        if files is None:
            return None
        hashes += [_sha256(file.resolve()) for file in files]
    return digest(hashes)


def _folder_of(source: str, revision: str | None, args: dict[str, Any]) -> Path | None:
    subfolder = args.get("subfolder") or "."
    if Path(source).is_dir():
        return Path(source, subfolder)
    with suppress(ValueError):  # Raised for a name that cannot be a Hub id.
        for name in ("config.json", "adapter_config.json"):
            file = Path(subfolder, name).as_posix()
            cached = try_to_load_from_cache(source, file, args.get("cache_dir"), revision)
            if isinstance(cached, str):
                return Path(cached).parent
    return None


def _sha256(file: Path) -> str:
    if file.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", file.name):
        return file.name  # The Hub's cache names large files by this hash.
    status = file.stat()
    return _read_sha256(file, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@functools.cache
def _read_sha256(file: Path, *_version: int) -> str:
    """Hash a file. `_version` is only part of the cache key, so a changed file is read again."""
    return sha256_of_file(file)
