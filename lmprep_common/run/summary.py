"""What an output holds, as it is printed at the end of a job, by a dry run and by inspect_tokens.py."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from lmprep_common.formats.file_layout import FileLayout
from lmprep_common.messages import counted, format_bytes, printable, some_of
from lmprep_common.storage.manifest import (
    BAD_RECORDS,
    TOKENIZER,
    Counts,
    Decontamination,
    Manifest,
    MarkerIds,
    Packing,
    Recipe,
    Share,
    Upstream,
)

_LABEL_WIDTH = 11
_MOST_STEP_COUNTS = 20
_BOOKKEEPING = (".table", TOKENIZER, BAD_RECORDS)


class Line(NamedTuple):
    """One printed line. An empty label continues the line above."""

    label: str
    text: str

    def __str__(self) -> str:
        return f"{self.label:<{_LABEL_WIDTH - 1}} {printable(self.text)}"


@dataclass(kw_only=True)
class TokenSetSummary:
    """The facts of one set of token files. Those that are not known are left at their defaults, and not printed."""

    counts: Counts
    dtype: str
    name: str | None = None  # worth giving only where no file names tell the sets apart
    files: list[str] | None = None
    size_bytes: int = 0  # of those files
    has_boundaries: bool = True  # another tool's files may not say where documents end
    holds_tokens: bool = True  # or else text or records
    tokenizer: str | None = None
    markers: MarkerIds | None = None
    recipe: Recipe | None = None  # only if this very job read the text
    packing: Packing | None = None
    trainer: str | None = None  # what to give the trainer

    def lines(self) -> Iterator[Line]:
        counts = self.counts
        if self.name:
            yield Line("split", self.name)
        if self.files is not None:
            yield Line("data", f"{_first_and_last(self.files)}, {format_bytes(self.size_bytes)}")
        if self.has_boundaries:
            repeated = f", {counts.repeated:,} repeated" if counts.repeated else ""
            yield Line("documents", f"{counts.read:,} read{repeated}, {counts.written:,} written{counts.drops()}")
        if self.recipe:
            yield from _recipe_lines(self.recipe, counts)
        yield from counted_lines(counts.noted)
        if self.holds_tokens:
            yield Line("tokens", f"{counts.tokens:,} as {self.dtype}, by {self.tokenizer or 'an unknown tokenizer'}")
            if self.markers:
                yield Line("markers", str(self.markers))
        yield from packing_lines(self.packing)
        if counts.unknown_tokens:
            yield Line("unknown", f"{counts.unknown_tokens / counts.tokens:.2%} of the tokens")
        if self.trainer:
            first, *others = self.trainer.splitlines()
            yield Line("trainer", first)
            for text in others:
                yield Line("", text)


@dataclass(kw_only=True)
class Summary:
    """An output, or what is expected of one. `before` and `after` are lines that only one kind of caller has."""

    token_sets: list[TokenSetSummary]
    mix: list[Share] = field(default_factory=list)
    lineage: list[Upstream] = field(default_factory=list)
    most_lineage: int = 5  # how many of the earlier jobs are named
    before: list[Line] = field(default_factory=list)
    after: list[Line] = field(default_factory=list)

    @classmethod
    def of_output(cls, manifest: Manifest, folder: Path, format: FileLayout) -> Self:
        """The summary of a finished output, from its manifest."""
        sizes = {output.name: output.size for output in manifest.outputs}
        token_sets = []
        for number, info in enumerate(manifest.streams):
            summary = TokenSetSummary(
                counts=info.counts,
                dtype=info.dtype,
                files=info.files,
                size_bytes=sum(sizes[name] for name in info.files),
                holds_tokens=manifest.has_tokens,
                tokenizer=manifest.tokenizer.name if manifest.tokenizer else None,
                markers=info.markers,
                packing=info.packing,
            )
            if info.counts.text_bytes:
                summary.recipe = manifest.recipes[number]
            if info.format == format.name and info.files:
                summary.trainer = "\n".join(format.trainer_lines(manifest, info, folder))
            token_sets.append(summary)
        before = [Line("folder", str(folder))]
        notes = [Line("note", note) for note in format.trainer_notes(manifest, folder)]
        after = [*_side_file_lines(manifest), *notes]
        return cls(token_sets=token_sets, mix=manifest.mix, lineage=manifest.lineage, before=before, after=after)

    def lines(self) -> Iterator[Line]:
        yield from self.before
        for token_set in self.token_sets:
            yield from token_set.lines()
        yield from mix_lines(self.mix)
        yield from lineage_lines(self.lineage, self.most_lineage)
        yield from self.after


def as_text(lines: Iterable[Line], indent: str = "") -> str:
    return "\n".join(f"{indent}{line}" for line in lines)


def _first_and_last(files: list[str]) -> str:
    if len(files) > 2:
        return f"{files[0]} ... {files[-1]} ({len(files):,} files)"
    return ", ".join(files) or "none"


def _side_file_lines(manifest: Manifest) -> Iterator[Line]:
    """The files that the format wrote beside the tokens, such as masks or an index."""
    listed = {name for info in manifest.streams for name in info.files}
    names = [file.name for file in manifest.outputs if file.name not in listed and not file.name.endswith(_BOOKKEEPING)]
    if names:
        yield Line("also", _first_and_last(names))


def _recipe_lines(recipe: Recipe, counts: Counts) -> Iterator[Line]:
    cleaners = []
    if recipe.ftfy:
        cleaners.append("ftfy")
    if recipe.normalizer:
        cleaners.append(recipe.normalizer)
    if cleaners:
        changed = f", which changed {counted(counts.cleaned, 'document')}" if counts.cleaned else ""
        yield Line("cleaning", " and ".join(cleaners) + changed)
    if recipe.decontaminated:
        yield Line("checked", _what_was_checked(recipe.decontaminated))


def counted_lines(step_counts: dict[str, int]) -> Iterator[Line]:
    """What the steps counted. Names of the form "GROUP: WHAT" get a line for each group."""
    groups = defaultdict(list)
    for name, count in step_counts.items():
        group, separator, what = name.partition(": ")
        if separator:
            groups[f"{group}: "].append(f"{count:,} {what}")
        else:
            groups[""].append(f"{count:,} {name}")
    label = "counted"
    for heading in sorted(groups):
        yield Line(label, heading + some_of(groups[heading], _MOST_STEP_COUNTS))
        label = ""


def _what_was_checked(check: Decontamination) -> str:
    text = f"for {check.ngram} words in a row of {counted(check.items, 'evaluation item')}"
    if check.min_words:
        text += f", or a whole question or item from {check.min_words} words"
    if check.too_short:
        text += f", {check.too_short:,} of them too short to match"
    return text


def packing_lines(packing: Packing | None) -> Iterator[Line]:
    if packing is None:
        return
    padded_share = packing.padding / (packing.rows * packing.length)
    yield Line(
        "packed",
        f"{packing.rows:,} rows of {packing.length:,}: {packing.padding:,} tokens of padding ({padded_share:.3%}), "
        f"{counted(packing.cuts, 'cut')} in documents longer than a row",
    )
    yield Line(
        "",
        f"concatenation would give {packing.padding % packing.length:,} tokens of padding and "
        f"{counted(packing.concatenation_cuts, 'cut')}",
    )


def mix_lines(shares: list[Share]) -> Iterator[Line]:
    """A table with a row for each source, or nothing if there are none."""
    if not shares:
        return
    total_weight = sum(share.weight for share in shares)
    has_validation = any(share.val_documents for share in shares)
    table = [["source", "available", "asked", "got", "weight", "share", "epochs"]]
    if has_validation:
        table[0] += ["val documents", "val tokens"]
    for share in shares:
        row = [printable(share.name), f"{share.available:,}", f"{share.asked:,}", f"{share.got:,}"]
        row += [f"{share.weight / total_weight:.2%}", f"{share.share:.2%}", f"{share.epochs:.3f}"]
        if has_validation:
            row += [f"{share.val_documents or 0:,}", f"{share.val_tokens or 0:,}"]
        table.append(row)
    name_width, *widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    label = "mix"
    for name, *cells in table:
        yield Line(label, "  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)]))
        label = ""
    if has_validation:
        yield Line("", "All but the last two columns are of the training split.")


def lineage_lines(lineage: list[Upstream], most: int) -> Iterator[Line]:
    for job in lineage[:most]:
        text = f"{Path(job.manifest).parent}, by {job.script.name}{job.total().drops()}"
        if job.decontaminated:
            text += f"; checked {_what_was_checked(job.decontaminated)}"
        yield Line("from", text)
    if len(lineage) > most:
        yield Line("from", counted(len(lineage) - most, "more job"))
