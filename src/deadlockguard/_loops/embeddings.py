"""Turns texts into unit vectors, with a local ONNX model or any LangChain `Embeddings`."""

from __future__ import annotations

import atexit
import importlib.util
import json
import math
import os
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from deadlockguard.errors import GuardError

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
#: The smallest comes first, because it is as accurate here, and twice as fast.
_WEIGHTS = ("onnx/model_quantized.onnx", "onnx/model.onnx", "model_quantized.onnx", "model.onnx")
_PACKAGES = ("onnxruntime", "tokenizers", "huggingface_hub", "numpy")
_TOKENS = 128


class Embeddings(Protocol):
    def embed_documents(self, texts: list[str]) -> list[list[float]]: ...


Model: TypeAlias = bool | str | os.PathLike[str] | Embeddings
Vector: TypeAlias = Sequence[float]
Embed: TypeAlias = Callable[[str], Vector]


class ModelError(GuardError):
    """The embedding model cannot be loaded."""


def is_installed() -> bool:
    return all(importlib.util.find_spec(package) for package in _PACKAGES)


def check(model: Model) -> None:
    """Raise now for a model that could never load."""
    if hasattr(model, "embed_documents"):
        return
    if not isinstance(model, bool | str | os.PathLike):
        raise TypeError(
            "semantic must be True, a model's name or folder, or a LangChain Embeddings, "
            f"not {type(model).__name__}"
        )
    if not is_installed():
        raise ModelError("A local model needs the extra: pip install 'deadlockguard[semantic]'")


def name_of(model: Model) -> str:
    if isinstance(model, bool):
        return DEFAULT_MODEL
    return os.fspath(model) if isinstance(model, str | os.PathLike) else type(model).__name__


def load(model: Model) -> Embed:
    """Return the function that embeds one text. A named model is downloaded on first use."""
    check(model)
    embedder: Any = model if hasattr(model, "embed_documents") else _local(name_of(model))
    # Half of an emoji is valid in a Python string, but tokenizers and servers refuse it.
    return lambda text: _unit(embedder.embed_documents([text.encode(errors="replace").decode()])[0])


def cosine(one: Vector, other: Vector) -> float:
    return sum(map(float.__mul__, one, other))


def _unit(vector: Vector) -> list[float]:
    length = math.hypot(*vector) or 1.0
    return [float(part) / length for part in vector]


@lru_cache(maxsize=2)
def _local(name: str) -> Embeddings:
    try:
        return _LocalModel(_fetch(name, _WEIGHTS), _fetch(name, ("tokenizer.json",)))
    except Exception as error:  # The hub, the tokenizer and the runtime share no base class.
        raise ModelError(f"Cannot load the embedding model {name!r}: {error}") from error


def _fetch(name: str, candidates: tuple[str, ...]) -> str:
    """Return the path of the first of these files that the folder, the cache or the hub has."""
    if Path(name).is_dir():
        paths: list[object] = [str(p) for file in candidates if (p := Path(name, file)).is_file()]
    else:
        import huggingface_hub as hub

        paths = [hub.try_to_load_from_cache(name, file) for file in candidates]
        if not any(isinstance(path, str) for path in paths):
            for file in candidates:
                try:
                    return str(hub.hf_hub_download(name, file))
                except hub.errors.EntryNotFoundError as error:
                    if isinstance(error, hub.errors.LocalEntryNotFoundError):
                        raise  # The machine is offline, which says nothing about the file.
    for path in paths:
        if isinstance(path, str):
            return path
    raise FileNotFoundError(f"it has no {' or '.join(candidates)}")


def _load_tokenizer(path: str) -> Any:
    """Version 1.0 of `tokenizers` changed its methods, but it reads the same settings."""
    from tokenizers import Tokenizer

    cut = {"direction": "Right", "max_length": _TOKENS, "strategy": "LongestFirst", "stride": 0}
    settings = json.loads(Path(path).read_bytes()) | {"padding": None, "truncation": cut}
    tokenizer = Tokenizer.from_str(json.dumps(settings))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


class _LocalModel:
    """A sentence-transformers model, exported to ONNX, with mean pooling."""

    def __init__(self, weights: str, tokenizer: str) -> None:
        import onnxruntime

        self._tokenizer = _load_tokenizer(tokenizer)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # This leaves the other cores to the agents.
        self._session = onnxruntime.InferenceSession(weights, options, ["CPUExecutionProvider"])
        self._inputs = [given.name for given in self._session.get_inputs()]
        # A daemon thread that returns from native code during the exit aborts the process, so the
        # exit waits for the text in hand and then keeps the lock.
        self._running = threading.Lock()
        atexit.register(self._running.acquire, timeout=1.0)

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        # Texts go one at a time, because in a batch quantisation makes each vector depend on
        # its neighbours.
        with self._running:
            return [self._embed(text) for text in texts]

    def _embed(self, text: str) -> list[float]:
        import numpy

        tokens = self._tokenizer.encode(text)
        known = {
            "input_ids": tokens.ids,
            "attention_mask": tokens.attention_mask,
            "token_type_ids": tokens.type_ids,
        }
        feed = {name: numpy.array([known[name]], dtype=numpy.int64) for name in self._inputs}
        vector: list[float] = self._session.run(None, feed)[0][0].mean(axis=0).tolist()
        return vector
