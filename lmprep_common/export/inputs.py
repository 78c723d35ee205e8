"""Opens the finished tokens that an export reads, and refuses those that do not belong together."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lmprep_common import UserError
from lmprep_common.messages import some_of, warn
from lmprep_common.reading.inputs import patterns_of
from lmprep_common.settings import TokenizerSettings
from lmprep_common.storage.files import checksum_of
from lmprep_common.storage.manifest import Input, JobKind
from lmprep_common.text.comparison import require_one_tokenizer
from lmprep_common.tokens.finding import Finder, paths_of
from lmprep_common.tokens.token_set import TokenSet


@dataclass(frozen=True, kw_only=True)
class ExportInput:
    """One set of finished tokens, with its part in the job."""

    token_set: TokenSet
    validation_name: str = ""  # "val" or "val/NAME", if it is a validation split that is to stay one
    mix_source: str = ""  # the name of the mix's source that it belongs to


def finished(given: Any, tokenizer: TokenizerSettings, dtype: str | None = None) -> list[ExportInput]:
    """Opens the outputs that an `input` key names, as the source of a job.

    All the outputs in a folder are merged. An output with splits keeps them, unless a split is named by itself.
    `tokenizer` and `dtype` describe other tools' files.
    """
    for path, times in Counter(map(Path, patterns_of(given))).items():
        if times > 1:
            warn(f"{path} is named more than once, but is taken once. mix_tokens.py can repeat it.")
    finder = Finder(tokenizer, dtype)
    by_files: dict[tuple[Path, ...], ExportInput] = {}
    for name in paths_of(given):
        found = finder.all_at(name)
        for token_set in found:
            each = ExportInput(token_set=token_set, validation_name=_validation_name(token_set, found, name))
            by_files.setdefault(tuple(file.resolve() for file in token_set.files), each)
    inputs = list(by_files.values())
    file, times = most_used_file(inputs)
    if times > 1:
        raise UserError(f"The inputs overlap: {file} would be exported {times} times.")
    return inputs


def _validation_name(token_set: TokenSet, found: list[TokenSet], path: str) -> str:
    """The set's name, if it is a validation split and `path` names the whole of its output."""
    manifest = token_set.manifest
    if manifest is None:
        return ""
    siblings = [other for other in found if other.manifest is manifest]
    if manifest.kind is JobKind.PREPARE and len(siblings) > 1:
        names = ", ".join(sibling.path for sibling in siblings)
        raise UserError(f"{path} holds the tokens of several keys. Name one: {names}.")
    is_whole = len(siblings) == len(manifest.streams)
    is_first = token_set.info is manifest.streams[0]  # which is the training split
    return token_set.info.name if is_whole and not is_first else ""


def most_used_file(inputs: Sequence[ExportInput]) -> tuple[Path, int]:
    """The file that is part of the most inputs, and of how many."""
    uses = Counter(file.resolve() for each in inputs for file in each.token_set.files)
    return uses.most_common(1)[0]


def by_source(inputs: Sequence[ExportInput], values: Sequence[Any]) -> np.ndarray:
    """Repeats a value of each input for each of its source files, so that a row's `source` can look it up."""
    return np.repeat(values, [len(each.token_set.info.sources) for each in inputs])


def chat_sources(inputs: Sequence[ExportInput]) -> np.ndarray:
    """Whether each source file of the merged inputs holds conversations."""
    return np.concatenate([each.token_set.is_chat for each in inputs])


def tokenizer_source(inputs: Sequence[ExportInput]) -> TokenSet | None:
    """The first input whose tokenizer is known. That is the tokenizer of the output."""
    return next((each.token_set for each in inputs if each.token_set.tokenizer_facts), None)


def require_compatible(inputs: Sequence[ExportInput]) -> None:
    """Refuses what can be seen to be unfit without reading a token. merge.py checks the rest."""
    token_sets = [each.token_set for each in inputs]
    for token_set in token_sets:
        if token_set.format.is_text:
            raise UserError(f"{token_set.path} holds text, not tokens. Give it as input to a preparing script first.")
        if token_set.index.is_retrieval:
            raise UserError(f"{token_set.path} is retmmap, whose padding would become data. Prepare it as mmap.")
        if not token_set.has_boundaries:
            raise UserError(f"{token_set.path} does not say where documents end. Give tokenizer.eos_id.")
    known = [token_set for token_set in token_sets if token_set.tokenizer_facts]
    if known:
        require_one_tokenizer((token_set.path, token_set.saved_tokenizer) for token_set in known)
        return
    if len({piece.dtype for token_set in token_sets for piece in token_set.pieces}) > 1:
        raise UserError("The inputs differ in dtype, so perhaps in tokenizer. If they share one, give tokenizer.path.")
    is_one_output = len({id(token_set.manifest) for token_set in token_sets}) == 1 and token_sets[0].manifest
    if not is_one_output and (len(token_sets) > 1 or len(token_sets[0].index.pairs) > 1):
        warn("files without a manifest do not name their tokenizer. They are taken to share one.")


def uneven_decontamination(inputs: Sequence[ExportInput]) -> str | None:
    """Says so if several outputs were not all checked against the same evaluation items."""
    if len({each.token_set.manifest_path or each.token_set.path for each in inputs}) == 1:
        return None  # if it is an uneven mix, that was accepted when it was made
    unchecked: set[str] = set()
    by_check: dict[tuple[str, int], set[str]] = {}
    for token_set in (each.token_set for each in inputs):
        for source in token_set.info.sources:
            if source.recipe is None:
                unchecked.add(token_set.path)
            elif source.documents:
                check = token_set.recipes[source.recipe].any_decontamination
                paths = by_check.setdefault((check.digest, check.ngram), set()) if check else unchecked
                paths.add(token_set.path)
    checked = "; ".join(some_of(sorted(paths), 3) for paths in by_check.values())
    if checked and unchecked:
        return (
            f"Decontaminated tokens ({checked}) would be mixed with unchecked ones ({some_of(sorted(unchecked), 3)}), "
            "which may hold evaluation items."
        )
    if len(by_check) > 1:
        return f"These were decontaminated with different items or ngram: {checked}."
    return None


def record_contents(inputs: Sequence[ExportInput], files: Sequence[Input]) -> None:
    """Notes in the manifest's `files` what our own manifests say of them, so that a moved input is the same input."""
    described = iter(files)
    for each in inputs:
        token_set = each.token_set
        outputs = token_set.manifest.outputs if token_set.manifest else []
        checksums = {token_set.folder / output.name: output.crc32 for output in outputs}
        version = _version_of(each, checksums)
        for path in token_set.files:
            file = next(described)
            file.crc32 = checksums.get(path)
            file.version = version


def record_foreign_checksums(inputs: Sequence[ExportInput], files: Sequence[Input]) -> None:
    """Reads the files whose checksum no manifest gave, and notes it."""
    paths = [path for each in inputs for path in each.token_set.files]
    for path, file in zip(paths, files, strict=True):
        if file.crc32 is None:
            checksum = checksum_of(path, 0, file.size)
            file.crc32 = None if checksum is None else f"{checksum:08x}"


def _version_of(each: ExportInput, checksums: dict[Path, str]) -> str:
    """A digest of all that decides the job and is not in the token files: the mask, the table, and the set's part."""
    token_set = each.token_set
    facts: list[object] = [each.validation_name, each.mix_source]
    if token_set.manifest:
        facts += [checksums[path] for path in [token_set.folder / token_set.info.table, *token_set.mask_files]]
    else:
        facts += [checksum_of(path, 0, path.stat().st_size) for path in token_set.mask_files]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
