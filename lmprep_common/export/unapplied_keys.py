"""Refuses a key of `ExportSettings` that is set, where the script has left out what would apply it."""

from lmprep_common import UserError
from lmprep_common.export.pack import PackingRequest
from lmprep_common.export.rows import Rows
from lmprep_common.formats.format import Format
from lmprep_common.formats.registry import FORMATS
from lmprep_common.settings import ExportSettings
from lmprep_common.storage.kept_table import DUPLICATE


def require_keys_applied(settings: ExportSettings, rows: Rows, format: Format, packing: PackingRequest | None) -> None:
    """Goes by the `rows` that the last step gave, so a step that another one calls counts too."""
    if settings.val_fraction not in (0, rows.hold_out.fraction):
        raise _ignored("val_fraction", "Put lm.hold_out(settings.val_fraction) among its steps")
    if settings.dedup and not rows.drops.has_reason(DUPLICATE):
        raise _ignored("dedup", "Put lm.dedup among its steps")
    if settings.shuffle and not rows.chosen_order and not format.shuffles:
        raise _ignored("shuffle", "Put lm.shuffle(settings.random_seed) among its steps")
    if settings.pack and not packing:
        raise _ignored("pack", "Give lm.format_of(settings) as its job's format")
    is_format_given = settings.format != getattr(type(settings), "format", None)  # a script may have a default
    if is_format_given and settings.format != format.name and {settings.format, format.name} <= FORMATS.keys():
        raise UserError(f"This script writes {format.name}, whatever format= says. Give format={format.name}.")


def _ignored(key: str, way_out: str) -> UserError:
    return UserError(f"{key} is set, but this script would ignore it. {way_out}, or leave out the key.")
