"""The formats by name. A new format is one file in this folder, one entry here, and one import in api.py."""

from lmprep_common import UserError
from lmprep_common.formats import flat, hdf5, megatron, npy, olmo, parquet, text
from lmprep_common.formats.format import Format

_CLASSES: list[type[Format]] = [
    megatron.Megatron,
    hdf5.Hdf5,
    npy.Npy,
    flat.NanoGpt,
    flat.LlmC,
    parquet.Parquet,
    olmo.Olmo,
    text.Text,
]
FORMATS = {kind.name: kind for kind in _CLASSES}


def export_format(name: str, prefix: str, token_per_file: int | None) -> Format:
    """The format that the keys of an export or mix describe."""
    names = [kind.name for kind in _CLASSES if kind.holds_tokens]
    if name not in names:
        raise UserError(f"format={name} is not one of: {', '.join(names)}.")
    return FORMATS[name].for_export(prefix, token_per_file)
