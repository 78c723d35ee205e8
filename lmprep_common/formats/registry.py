"""The formats by name. A new format is one file in this folder and one entry here.

It needs an entry in api.py only if scripts are to name its class.
"""

import pkgutil
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from lmprep_common import UserError
from lmprep_common.formats.file_layout import paths_in
from lmprep_common.formats.format import Format
from lmprep_common.storage.manifest import Manifest

# Each format's `name`, and its "module:class" in this folder.
_PLACES = {
    "megatron": "megatron:Megatron",
    "hdf5": "hdf5:Hdf5",
    "npy": "npy:Npy",
    "nanogpt": "flat:NanoGpt",
    "llmc": "flat:LlmC",
    "parquet": "parquet:Parquet",
    "olmo": "olmo:Olmo",
    "text": "text:Text",
}


class _Formats(Mapping[str, type[Format]]):
    """The classes by name. Each is imported when it is asked for, so that a job loads only those that it uses."""

    def __getitem__(self, name: str) -> type[Format]:
        return pkgutil.resolve_name(f"{__package__}.{_PLACES[name]}")

    def __iter__(self) -> Iterator[str]:
        return iter(_PLACES)

    def __len__(self) -> int:
        return len(_PLACES)


FORMATS = _Formats()


def export_format(name: str, prefix: str, token_per_file: int | None) -> Format:
    """The format that the keys of an export or mix describe."""
    names = [kind.name for kind in FORMATS.values() if not kind.is_text]
    if name not in names:
        raise UserError(f"format={name} is not one of: {', '.join(names)}.")
    return FORMATS[name].for_export(prefix, token_per_file)


def remove_trainer_caches(manifest: Manifest, folder: Path) -> None:
    """Removes what trainers derived from files of the names in `manifest`, which are about to be replaced."""
    for info in manifest.streams:
        if info.format not in FORMATS:  # it holds no tokens, or is a script's own
            continue
        for cache in FORMATS[info.format].trainer_caches(paths_in(folder, info)):
            # An old manifest is only a file that anybody may have written.
            if ".." not in cache.parts and cache.is_relative_to(folder.absolute()):
                _remove_cache(cache)


def _remove_cache(cache: Path) -> None:
    try:
        if cache.is_symlink() or cache.is_file():  # what a link leads to may serve other data too
            cache.unlink()
        else:
            shutil.rmtree(cache)
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        raise UserError(
            f"{cache} holds a trainer's index of the old tokens, and cannot be removed: {error.strerror}. "
            "Remove it yourself, and the same command then finishes."
        ) from None
