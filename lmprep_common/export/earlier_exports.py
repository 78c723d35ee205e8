"""Refuses finished exports of conversations that have this job's identity, but were made by rules since corrected."""

from collections.abc import Sequence
from pathlib import Path

from lmprep_common import UserError
from lmprep_common.export.splits import Split
from lmprep_common.storage.manifest import Manifest

_WAY_OUT = "It still opens and exports. To make it anew, choose another output_dir, or remove that folder."


def require_same_separator(manifest: Manifest, folder: Path, eos: int | None) -> None:
    markers = manifest.streams[0].markers
    if markers and markers.after and markers.after[-1] != eos:
        stored = markers.after[-1]
        raise UserError(
            f"{folder} ends its documents with the id {stored}, which also stands inside conversations, and this "
            f"command now uses {eos}. {_WAY_OUT} With tokenizer.eos_id={stored}, it gets the same files again."
        )


def may_have_missed_copies(manifest: Manifest) -> bool:
    """Whether the export took a conversation in two layouts for two. Those that know better give inputs a version."""
    return not manifest.inputs[0].version


def require_same_counts(manifest: Manifest, folder: Path, splits: Sequence[Split]) -> None:
    stored = [(info.counts.written, info.counts.tokens) for info in manifest.streams]
    if stored != [(split.counts.written, split.counts.tokens) for split in splits]:
        raise UserError(
            f"{folder} took conversations that differ only in their layout for different ones, so it may hold one "
            f"twice, or in both splits. {_WAY_OUT}"
        )
