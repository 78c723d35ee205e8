"""Keeps URLs with secrets out of the files that Hydra and submitit write. The environment holds them instead.

Slurm hands the environment on to every task.
"""

import io
import itertools
import os
import pickle
import re
import types
from collections.abc import Callable
from typing import Any

from omegaconf import DictConfig, OmegaConf

from lmprep_common import UserError
from lmprep_common.urls import without_secrets

_VARIABLE_PREFIX = "LMPREP_URL_"
_REFERENCE = re.compile(rf"\$\{{oc\.env:({_VARIABLE_PREFIX}\d+)\}}")


def has_secrets(value: str) -> bool:
    return "://" in value and without_secrets(value) != value


def reference_to(value: str) -> str:
    """Returns an interpolation that gives `value`."""
    return f"${{oc.env:{_variable_holding(value)}}}"


def with_public_urls(text: str) -> str:
    """Replaces each reference by its URL, without the secrets."""
    return _REFERENCE.sub(lambda match: without_secrets(os.environ[match[1]]), text)


def hide_in_config(config: Any) -> None:
    """Replaces the URLs with secrets that came from a preset or a default."""
    raw: Any = OmegaConf.to_container(config)
    for key, value in raw.items() if isinstance(config, DictConfig) else enumerate(raw):
        if isinstance(value, str) and has_secrets(value):
            config[key] = reference_to(config[key])
        elif isinstance(value, dict | list) and key != "hydra":
            hide_in_config(config[key])


def pickled(value: Any) -> bytes:
    """Pickles code and values for another machine. A text that holds a hidden URL is replaced by a variable's name."""
    import cloudpickle  # on use, for start-up time

    urls = [url for name, url in os.environ.items() if name.startswith(_VARIABLE_PREFIX)]

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, item: Any) -> str | None:
            if isinstance(item, str) and any(url in item for url in urls):
                return _variable_holding(item)
            return None

        def reducer_override(self, item: Any) -> Any:
            if isinstance(item, types.CodeType):  # cloudpickle drops the file's name, which a traceback needs.
                make, arguments = self.dispatch_table[types.CodeType](item)
                return _code_of_file, (make, arguments, item.co_filename)
            return super().reducer_override(item)

    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()


def unpickled(content: bytes) -> Any:
    return _Unpickler(io.BytesIO(content)).load()


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, name: str) -> str:
        if name not in os.environ:
            raise UserError(f"Slurm did not pass on the variable {name}, which holds a URL. Launch with --export=ALL.")
        return os.environ[name]


def _code_of_file(make: Callable[..., types.CodeType], arguments: tuple[Any, ...], file: str) -> types.CodeType:
    return make(*arguments).replace(co_filename=file)


def _variable_holding(value: str) -> str:
    names = (f"{_VARIABLE_PREFIX}{number}" for number in itertools.count())
    return next(name for name in names if os.environ.setdefault(name, value) == value)
