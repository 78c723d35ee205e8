"""A job over rows: its source is finished tokens, and its steps choose and order their documents."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from lmprep_common import UserError
from lmprep_common.export import inputs as export_inputs
from lmprep_common.export import shared_split
from lmprep_common.export.comparison import Comparison
from lmprep_common.export.drops import DropLedger
from lmprep_common.export.estimate import Size, disk_estimate, input_size, megatron_blend
from lmprep_common.export.hold_out import TRAIN, VAL, HoldOut
from lmprep_common.export.inputs import ExportInput
from lmprep_common.export.long_conversations import TRUNCATED, fit_conversations, with_truncation
from lmprep_common.export.merge import Backing, Merged, merge
from lmprep_common.export.pack import PackingRequest
from lmprep_common.export.quotas import MixRequest, warn_about_shares
from lmprep_common.export.rows import Rows, RowStep, StepWithHooks, Workplace
from lmprep_common.export.selection import without_copies_of_validation
from lmprep_common.export.separator import separator_of
from lmprep_common.export.shared_split import SharedSplit, StoredSplit
from lmprep_common.export.split_files import SplitWriter
from lmprep_common.export.splits import Split, splits_of, with_validation_sizes
from lmprep_common.export.unapplied_keys import require_keys_applied
from lmprep_common.formats.contents import Contents, Vocabulary
from lmprep_common.formats.format import Format, RowStyle
from lmprep_common.formats.registry import export_format
from lmprep_common.messages import warn
from lmprep_common.reading.files import describe
from lmprep_common.run.estimate import Effort, Estimate
from lmprep_common.run.job import Job, Run, UnresumableError
from lmprep_common.run.layout import Layout
from lmprep_common.run.pool import WorkerError, usable_cpus
from lmprep_common.run.summary import Line, Summary, TokenSetSummary
from lmprep_common.settings import ExportSettings, RunSettings
from lmprep_common.storage.corpus import constant
from lmprep_common.storage.disk_array import DiskArray, close_files
from lmprep_common.storage.files import CorruptDataError
from lmprep_common.storage.lineage import lineage_of
from lmprep_common.storage.manifest import JobKind, Manifest, MarkerIds, Share

_USUAL_LARGEST_ID = 2**15  # for an estimate of files that name no tokenizer, until they are read


@dataclass(frozen=True)
class Target:
    """What an export writes: a format, and how its documents are packed into rows, if they are."""

    format: Format
    packing: PackingRequest | None = None


def format_of(settings: ExportSettings) -> Target:
    """The format and the packing that the keys of an export or mix describe. It is the last argument of the job."""
    format = export_format(settings.format, settings.prefix, settings.token_per_file)
    if settings.token_per_file and not _takes_file_size(settings.format):
        warn(f"token_per_file has no effect: format={format.name} does not cut its tokens into files by size.")
    if not settings.pack:
        if settings.on_too_long != "fail":
            raise UserError(f"on_too_long={settings.on_too_long} is for conversations longer than a row. Give pack.")
        return Target(format)
    return Target(
        format, PackingRequest(length=settings.pack, seed=settings.random_seed, on_too_long=settings.on_too_long)
    )


def _takes_file_size(name: str) -> bool:
    """Whether the format turns out differently for different values of `token_per_file`."""
    return vars(export_format(name, "", 1)) != vars(export_format(name, "", 2))


class _Outcome(NamedTuple):
    """What the steps made of the inputs."""

    merged: Merged
    splits: list[Split]
    shares: list[Share]
    shared: SharedSplit | None


class _State(NamedTuple):
    """What a rank needs to open a shared split."""

    folder: str  # from the work folder
    stored: StoredSplit


class ExportJob(Job):
    """Merges the inputs, runs the steps over their rows, and writes each split. A mix also has a `MixRequest`."""

    kind = JobKind.EXPORT
    format: Format

    def __init__(
        self,
        sources: Sequence[ExportInput],
        steps: Sequence[RowStep],
        target: Format | Target,
        mix: MixRequest | None = None,
    ) -> None:
        if isinstance(target, Format):
            target = Target(target)
        self.format = target.format
        self._packing = target.packing
        self._sources = sources
        self._token_sets = [each.token_set for each in sources]
        self.steps = steps
        self._steps_with_hooks = [step for step in steps if isinstance(step, StepWithHooks)]
        self._mix = mix
        self._settings: ExportSettings | None = None  # if the script has those keys
        self.inputs = [describe(str(path), "tokens") for token_set in self._token_sets for path in token_set.files]
        export_inputs.require_compatible(sources)
        self._tokenizer_source = export_inputs.tokenizer_source(sources)
        self._facts = self._tokenizer_source.tokenizer_facts if self._tokenizer_source else None
        self.comparison = Comparison(sources)
        self.eos = separator_of(sources, self.format)
        self.format = self.format.check(self._contents(largest_id=0))

    def configure(self, settings: RunSettings) -> None:
        if isinstance(settings, ExportSettings):
            self._settings = settings

    def patterns(self) -> list[str]:
        folders = ["", f"{TRAIN}/", f"{VAL}/", f"{VAL}/*/"]
        return [folder + pattern for folder in folders for pattern in self.format.patterns("text")]

    def describe(self, manifest: Manifest, folder: Path) -> None:
        self._require_own_folder(folder)
        if self._facts:
            manifest.tokenizer = replace(self._facts, file="")
        export_inputs.record_contents(self._sources, manifest.inputs)
        manifest.lineage = lineage_of(
            (each.manifest_path, each.manifest) for each in self._token_sets if each.manifest_path and each.manifest
        )
        if self._mix:
            try:
                self._mix.rough_quotas(self._sources)
            except UserError:  # so a sweep stops before its first job
                self._rehearse(workers=0)  # which refuses with the exact numbers

    def estimate(self, settings: RunSettings, effort: Effort) -> Estimate:
        self._require_even_decontamination(settings)
        if effort is Effort.ROUGH:
            documents, tokens = input_size(self._sources)
            if self._mix:
                quotas = self._mix.rough_quotas(self._sources)
                passes = max(1, *(-(-share.asked // (share.available or 1)) for share in quotas))
                documents *= passes
                tokens *= passes
            return self._disk_estimate(Size(documents, tokens), _USUAL_LARGEST_ID)
        outcome = self._rehearse(usable_cpus() if settings.workers is None else settings.workers)
        documents = sum(split.counts.written for split in outcome.splits)
        tokens = sum(split.counts.tokens for split in outcome.splits)
        padding = sum(split.fit.facts.padding for split in outcome.splits if split.fit)
        estimate = self._disk_estimate(Size(documents, tokens + padding), outcome.merged.largest_id)
        if effort is Effort.THOROUGH:
            estimate.basis = "the rows of all documents"
            estimate.summary = self._expected_summary(outcome)
            warn_about_shares(outcome.shares)
        return estimate

    def do_share(self, run: Run) -> bool:
        self._require_even_decontamination(run.settings)
        sharing = [step for step in self._steps_with_hooks if step.has_shared_work]
        if not sharing:
            return True
        for token_set in self._token_sets:  # the steps rely on the inputs' tables and indexes
            problems = token_set.problems_outside_bulk()
            if problems:
                raise UnresumableError(f"An input is damaged: {problems[0]}. Restore it, or make its output again.")
        with tempfile.TemporaryDirectory(dir=run.output.work, ignore_cleanup_errors=True) as scratch:
            for step in sharing:
                step.do_share(Workplace(inputs=self._sources, scratch=Path(scratch), workers=run.workers, run=run))
            close_files()
        return True

    def lay_out(self, run: Run, layout: Layout) -> None:
        for token_set in self._token_sets:
            layout.add_finished(token_set)
        workplace = Workplace(inputs=self._sources, scratch=layout.scratch, workers=run.workers, run=run)
        try:
            backing = self._backing()
            merged, splits, shares, shared = self._run_steps(backing, workplace, layout.folder)
            has_sentences = any(split.corpus.has_sentences for split in splits)
            format = self.format.check(self._contents(merged.largest_id, has_sentences))
        except (CorruptDataError, WorkerError):  # these may not happen again, so the work is worth keeping
            raise
        except UserError as error:
            raise UnresumableError(str(error)) from None
        layout.backing_arrays = backing.arrays()
        if shared:
            layout.backing_arrays += shared.backing_arrays()
            layout.state = np.frombuffer(msgspec.json.encode(_State(layout.committed_folder, shared.stored)), np.uint8)
        writer = SplitWriter(
            layout=layout,
            format=format,
            dtype=self._dtype(merged.largest_id),
            markers=format.stored_markers(merged.markers) if merged.markers else None,
            merged=merged.corpus,
            packing=self._packing,
            padding=self._padding_in(backing),
        )
        for split in splits:
            writer.add(split)
        if self._tokenizer_source:
            layout.add_tokenizer(format.prefix, self._tokenizer_source.saved_tokenizer)
        manifest = layout.manifest
        manifest.mix = shares
        manifest.recipes = merged.recipes
        if self._packing and any(TRUNCATED in split.counts.noted for split in splits):
            manifest.recipes = [with_truncation(recipe, self._packing.length) for recipe in merged.recipes]
        export_inputs.record_foreign_checksums(self._sources, manifest.inputs)

    def backing_arrays(self, run: Run, state: np.ndarray) -> list[DiskArray]:
        backing = self._backing()
        if not len(state):
            return backing.arrays()
        folder, stored = msgspec.json.decode(state.tobytes(), type=_State)
        return backing.arrays() + SharedSplit(stored, run.output.work / folder, backing).backing_arrays()

    def check_finished(self, manifest: Manifest, folder: Path) -> None:
        # Where the inputs have no version, only this shows that a file has gone over to another source.
        if self._mix and [share.sources for share in manifest.mix] != [share.sources for share in self._mix.shares]:
            raise UserError(f"{folder} holds a mix whose sources have other files. Choose another output_dir.")

    def warn_about(self, manifest: Manifest, folder: Path, settings: RunSettings) -> None:
        self.format.warn_about(manifest)
        for step in self._steps_with_hooks:
            step.warn_about(manifest)
        warn_about_shares(manifest.mix)

    # Choosing the documents.

    def _run_steps(self, backing: Backing, workplace: Workplace, lasting_folder: Path) -> _Outcome:
        """`lasting_folder` is for files that are read after the layout."""
        merged = merge(self._token_sets, backing, self.eos, self.format.separator, workplace.scratch)
        if self._facts and merged.largest_id > self._facts.max_id:
            raise UserError(f"An input holds the id {merged.largest_id}, which {self._facts.name} does not have.")
        rows = Rows(
            corpus=merged.corpus,
            blocks=merged.corpus.rows(),
            count=merged.corpus.documents,
            comparison=self.comparison,
            hold_out=HoldOut(self._sources),
            drops=DropLedger(workplace.scratch),
            workplace=workplace,
        )
        if self._packing:
            rows = fit_conversations(rows, self._packing)
        if rows.hold_out.has_validation:
            rows = without_copies_of_validation(rows)
        for step in self.steps:
            rows = step(rows)
        if self._mix and not rows.shares:
            raise UserError("The mix's weights and total_tokens would be ignored. Put mix.draw among its steps.")
        if self._settings:
            require_keys_applied(self._settings, rows, self.format, self._packing)
        rows = rows.in_order()
        shared = None
        if shared_split.is_worth_sharing(rows) and not self._packing and backing.is_all_of(merged.corpus):
            stored, rows = shared_split.store_runs(rows, lasting_folder, self._dtype(merged.largest_id))
            shared = SharedSplit(stored, lasting_folder, backing)
        splits = splits_of(rows, shared, merged.sources, self._packing, pad_id=self.eos or 0)
        return _Outcome(merged, splits, with_validation_sizes(rows.shares, splits), shared)

    def rehearsed_splits(self) -> list[Split]:
        """The splits that this job would write. Only their counts can be used."""
        return self._rehearse(workers=0).splits

    def _rehearse(self, workers: int) -> _Outcome:
        """Runs the steps in a temporary folder. Only the counts of the outcome can be used."""
        with tempfile.TemporaryDirectory(prefix="lmprep-") as scratch:
            workplace = Workplace(inputs=self._sources, scratch=Path(scratch), workers=workers, run=None)
            try:
                return self._run_steps(self._backing(), workplace, workplace.scratch)
            finally:
                close_files()

    # The tokens and their format.

    @property
    def _padding_length(self) -> int:
        if self._packing and self.format.holds_rows is RowStyle.PADDED:
            return self._packing.length
        return 0

    def _backing(self) -> Backing:
        padding = constant(self.eos or 0, self._padding_length) if self._padding_length else None
        return Backing.of(self._token_sets, padding)

    def _padding_in(self, backing: Backing) -> Backing | None:
        if not self._padding_length:
            return None
        return backing.part(len(backing.tokens) - self._padding_length, len(backing.tokens))

    def _vocabulary(self, largest_id: int) -> Vocabulary | None:
        """None for files of an unknown tokenizer that stay in their format, and so keep their dtype."""
        if self._facts:
            return Vocabulary(self._facts.vocab_size, self._facts.max_id)
        if all(token_set.format.name == self.format.name for token_set in self._token_sets):
            return None
        return Vocabulary(largest_id + 1, largest_id)

    def _dtype(self, largest_id: int) -> np.dtype:
        vocabulary = self._vocabulary(largest_id)
        if vocabulary is not None:
            return self.format.dtype(*vocabulary)
        dtype = self._token_sets[0].tokens.dtype
        if largest_id > np.iinfo(dtype.name).max:  # an EOS that was added
            return self.format.dtype(largest_id + 1, largest_id)
        return dtype

    def _contents(self, largest_id: int, has_sentences: bool | None = None) -> Contents:
        masked = [token_set for token_set in self._token_sets if token_set.has_mask]
        return Contents(
            vocabulary=self._vocabulary(largest_id),
            markers=None if self.eos is None else MarkerIds(before=[], after=[self.eos]),
            has_mask=bool(masked),
            sentences=has_sentences,
            row_length=self._packing.length if self._packing else None,
            is_export=True,
            origin=(masked or self._token_sets)[0].path,
        )

    # Describing the job.

    def _require_even_decontamination(self, settings: RunSettings) -> None:
        """It is asked only of a job with work to do, so that a finished output stays finished."""
        problem = export_inputs.uneven_decontamination(self._sources)
        if not problem:
            return
        way_out = "Prepare all of them with the same decontaminate="
        if not isinstance(settings, ExportSettings):
            raise UnresumableError(f"{problem} {way_out}, or derive the script's settings from lm.ExportSettings.")
        if not settings.uneven_decontamination:
            raise UnresumableError(f"{problem} {way_out}, or accept this with uneven_decontamination=true.")

    def _require_own_folder(self, folder: Path) -> None:
        ours = folder.resolve()
        for token_set in self._token_sets:
            theirs = token_set.folder.resolve()
            if _is_or_holds_as_split(ours, theirs) or (token_set.manifest and _is_or_holds_as_split(theirs, ours)):
                raise UserError(
                    f"output_dir={folder} holds an input, or is part of one. Export to a folder of its own."
                )

    def _disk_estimate(self, output: Size, largest_id: int) -> Estimate:
        return disk_estimate(
            self._sources,
            output,
            format=self.format,
            token_bytes=self._dtype(largest_id).itemsize,
            packing=self._packing,
            step_bytes=sum(step.scratch_bytes for step in self._steps_with_hooks),
        )

    def _expected_summary(self, outcome: _Outcome) -> Summary:
        token_sets = [
            TokenSetSummary(
                name=split.name,
                counts=split.counts,
                dtype=self._dtype(outcome.merged.largest_id).name,
                tokenizer=self._facts.name if self._facts else None,
                packing=split.fit.facts if split.fit else None,
            )
            for split in outcome.splits
        ]
        summary = Summary(token_sets=token_sets, mix=outcome.shares)
        if outcome.shares:
            summary.after.append(Line("blend", megatron_blend(self._sources, outcome.shares)))
        return summary


def _is_or_holds_as_split(output: Path, folder: Path) -> bool:
    """Whether `folder` is the folder `output`, or is where a split of that would lie."""
    return folder in (output, output / TRAIN, output / VAL) or folder.parent == output / VAL
