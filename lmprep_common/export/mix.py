"""A mix as a job: an export of several named sources, with the step that draws their shares."""

import dataclasses
import secrets
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from lmprep_common import UserError
from lmprep_common.export.draw import TOLERANCE, Draw, repeated, set_quotas
from lmprep_common.export.job import ExportJob, finished
from lmprep_common.export.selection import Rows, RowStep
from lmprep_common.formats.format import Format
from lmprep_common.run.job import Run
from lmprep_common.run.layout import Layout
from lmprep_common.run.summary import mix_lines
from lmprep_common.settings import RunSettings, TokenizerSettings
from lmprep_common.storage.corpus import ROW
from lmprep_common.storage.disk_array import close_files, from_file
from lmprep_common.storage.manifest import Manifest, Share
from lmprep_common.storage.row_order import sorted_rows


@dataclass(kw_only=True)
class MixSource:
    input: Any  # A finished output's folder, a token file or prefix, a glob, or [a,list,of,them].
    weight: float  # Its share of the tokens, as a part of the sum of all weights.
    max_epochs: float = 1.0  # How often it may be used.
    dtype: str | None = None  # Of another tool's files without a header or index, such as uint16.


class Mix:
    """The sources are taken in the order of their names, so that the order of a command's keys does not matter."""

    def __init__(self, sources: dict[str, MixSource], total: int | None, seed: int, tokenizer: TokenizerSettings):
        if not sources:
            raise UserError("Name the sources, as in sources.web.input=tokens/web sources.web.weight=60.")
        self.total, self._seed, self.parts, self.shares = total, seed, {}, []
        for name, source in sorted(sources.items()):
            if not (0 <= source.weight < np.inf and 0 < source.max_epochs < np.inf):
                raise UserError(f"sources.{name} needs a finite weight of at least 0, and a finite max_epochs above 0.")
            try:
                self.parts[name] = outputs = finished(source.input, tokenizer, source.dtype)
            except UserError as error:
                raise UserError(f"In sources.{name}.input: {error}") from None
            self.shares.append(Share(name, source.weight, source.max_epochs, sum(len(o.origins) for o in outputs)))
        self.outputs = list(chain.from_iterable(self.parts.values()))
        file, times = Counter(file.resolve() for each in self.outputs for file in each.stream.files).most_common(1)[0]
        if times > 1:
            raise UserError(f"{file} is in {times} sources. Name it once; max_epochs lets a source repeat.")
        self.repeats, self._most_copies = 0, 1

    def draw(self, rows: Rows) -> Rows:
        """A step: each source's quota of the training side, and the validation side as it is."""
        train_path, val_path = (rows.corpus.scratch / secrets.token_hex(8) for _ in range(2))
        with train_path.open("wb") as train_file, val_path.open("wb") as val_file:
            for block in rows.blocks:
                block["copy"], is_val = 1, rows.split.is_val(block)  # how many copies, until they are made
                train_file.write((block.compress(~is_val) if is_val.any() else block).data)
                val_file.write(block.compress(is_val).data)
        train, val = from_file(train_path, ROW), from_file(val_path, ROW)
        share_of = np.repeat(range(len(self.shares)), [share.sources for share in self.shares])
        draw = Draw(train.blocks, share_of, self.shares, self.total, self._seed)
        self.repeats, self._most_copies = 0, draw.most_copies

        def drawn() -> Iterator[np.ndarray]:
            dropping = rows.split.listing("not drawn", rows.corpus.scratch)
            for block, copies in draw.copies():
                dropping(block.compress(copies == 0))
                block["copy"] = copies
                self.repeats += int(copies.sum()) - int(np.count_nonzero(copies))
                yield block if copies.all() else block.compress(copies > 0)
            yield from val.blocks()
            close_files()
            train_path.unlink()

        chosen, count = rows.then("not drawn", drawn()), draw.documents + len(val)
        return dataclasses.replace(chosen, blocks=repeated(chosen.blocks), count=count)

    def pass_by_pass(self, rows: Rows) -> Rows:
        """A step, in place of a shuffle: the first copies in the sources' order, then the second, and so on."""
        lap = len(rows.corpus.tokens) + 1

        def key(block: np.ndarray) -> np.ndarray:
            return block["copy"] * np.uint64(lap) + block["start"].astype(np.uint64)

        blocks = sorted_rows(rows.blocks, rows.count, key, rows.corpus.scratch, (0, lap * self._most_copies))
        return dataclasses.replace(rows, blocks=blocks, needs_sorting=False)

    def job(self, steps: Sequence[RowStep], format: Format) -> "MixJob":
        return MixJob(self, steps, format)


class MixJob(ExportJob):
    def __init__(self, mix: Mix, steps: Sequence[RowStep], format: Format) -> None:
        super().__init__(mix.outputs, steps, format)
        self.mix = mix

    def describe(self, manifest: Manifest, folder: Path) -> None:
        super().describe(manifest, folder)
        for name, outputs in self.mix.parts.items():  # their places are no part of the identity, but whose they are is
            source = manifest.settings.setdefault("sources", {}).setdefault(name, {})
            source["files"] = sum(len(each.stream.files) for each in outputs)
        try:
            self._roughly()
        except UserError:  # so a sweep stops before its first job
            self._rehearse()  # which has the exact numbers

    def disk_bytes(self, settings: RunSettings, is_rough: bool) -> tuple[int, int]:
        scale = max(1.0, *(share.asked / (share.available or 1) for share in self._roughly())) if is_rough else 1
        output, peak = super().disk_bytes(settings, is_rough)
        return int(output * scale), int(peak * scale)

    def dry_run(self, settings: RunSettings) -> str:
        lines = [super().dry_run(settings), *(f"  {line}" for line in mix_lines(self.mix.shares))]
        return "\n".join([*lines, f"  blend      {self._data_path()}", *_missed(self.mix.shares)])

    def lay_out(self, run: Run, layout: Layout) -> None:
        super().lay_out(run, layout)
        layout.manifest.mix, counts = self.mix.shares, layout.manifest.streams[0].counts
        counts.read, counts.repeated = counts.read - self.mix.repeats, self.mix.repeats

    def remarks(self, manifest: Manifest, folder: Path, settings: RunSettings) -> list[str]:
        return [*super().remarks(manifest, folder, settings), *_missed(manifest.mix)]

    def _roughly(self) -> list[Share]:
        """The quotas if no document were held out or a duplicate, and each gained an EOS."""
        shares = [dataclasses.replace(share) for share in self.mix.shares]
        for share, outputs in zip(shares, self.mix.parts.values(), strict=True):
            sizes = [(len(each.stream.tokens), each.stream.entry) for each in outputs]
            share.available = sum(tokens + (entry.counts.written if entry else tokens) for tokens, entry in sizes)
        set_quotas(shares, self.mix.total)
        return shares

    def _data_path(self) -> str:
        """A source of several pairs shares its weight among them by their sizes."""
        words, whole = ["--data-path"], sum(share.weight for share in self.mix.shares)
        for share, outputs in zip(self.mix.shares, self.mix.parts.values(), strict=True):
            streams = [each.stream for each in outputs if share.weight]
            if any({pair.layout for pair in stream.pairs} != {"mmap"} for stream in streams):
                return f"Megatron could not blend these itself: {share.name} is not in its mmap format."
            tokens = sum(len(stream.tokens) for stream in streams)
            for path, piece in (pair for s in streams for pair in zip(s.token_files, s.pieces, strict=True)):
                weight = share.weight / whole * len(piece) / tokens
                words += [f"{weight:.6g}", str(path.with_suffix(""))] if weight else []
        return shlex.join(words)


def _missed(shares: list[Share]) -> list[str]:
    return [
        f"warning: {share.name} gives {share.got:,} tokens, not {share.asked:,}: whole documents come no closer."
        for share in shares
        if abs(share.got - share.asked) > TOLERANCE * share.asked
    ]
