"""Loads a tokenizer.json into the `tokenizers` library, if possible while the rest of a job is still being set up."""

import os
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import tokenizers

IS_BEFORE_1 = tokenizers.__version__.startswith("0.")
CAN_PRELOAD = not IS_BEFORE_1  # 0.2x holds the GIL while it loads

_preloaded: dict[bytes, Future[Any]] = {}  # by the file's content


def preload_library(content: bytes) -> None:
    """Starts loading in a thread. The result, or the error, goes to the next `load_library` if that has equal bytes."""
    executor = ThreadPoolExecutor(max_workers=1)
    _preloaded[content] = executor.submit(_load, content)
    executor.shutdown(wait=False)


def load_library(content: bytes) -> Any:
    """Returns the library's tokenizer. It never truncates or pads, and starts no threads."""
    loaded = _preloaded.get(content)
    _end_preloading()
    return loaded.result() if loaded else _load(content)


def _end_preloading() -> None:
    wait(_preloaded.values())
    _preloaded.clear()


os.register_at_fork(before=_end_preloading)  # A child would wait for ever for a thread that it lacks.


def _load(content: bytes) -> Any:
    library: Any = tokenizers.Tokenizer.from_str(content.decode())
    if IS_BEFORE_1:
        library.no_truncation()
        library.no_padding()
        return library
    tokenizers.set_max_threads(1)
    library.truncation = None
    library.padding = None
    return library.compile()
