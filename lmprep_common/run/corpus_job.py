"""A job that reads a corpus. Every batch goes through its steps in a worker, and what is stored becomes its files."""

import dataclasses
import functools
import logging
from abc import abstractmethod
from collections.abc import Callable
from pathlib import Path

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.file_layout import FileUnit
from lmprep_common.messages import counted, warn
from lmprep_common.reading.files import InputFile
from lmprep_common.run import work_folder
from lmprep_common.run.batch_runner import BatchRunner
from lmprep_common.run.copy_plan import DamagedInputError
from lmprep_common.run.document_columns import DocumentColumns
from lmprep_common.run.estimate import Effort, Estimate
from lmprep_common.run.extension import ExtendableJob, Extension
from lmprep_common.run.folder import OutputFolder
from lmprep_common.run.input_lineage import inherited_decontamination, manifests_behind
from lmprep_common.run.job import Run, UnresumableError
from lmprep_common.run.kept_results import KeptResults, OldOutput
from lmprep_common.run.layout import Layout
from lmprep_common.run.ledger import LedgerShape, Parts
from lmprep_common.run.ledger_results import LedgerResults
from lmprep_common.run.results import InputResults, Results, SetToWrite
from lmprep_common.run.unapplied_keys import problem_with_keys
from lmprep_common.run.work_plan import WorkPlan
from lmprep_common.settings import JobSettings, RunSettings
from lmprep_common.steps.decontamination import decontaminate
from lmprep_common.steps.pipeline import Pipeline
from lmprep_common.storage import manifest as manifests
from lmprep_common.storage.disk_array import DiskArray, as_backing_array
from lmprep_common.storage.lineage import lineage_of
from lmprep_common.storage.manifest import Counts, Manifest, TokenSetInfo

log = logging.getLogger(__name__)

_LEAST_BATCH_BYTES = 1024


class CorpusJob(ExtendableJob):
    """The reading, resuming and accounting. A subclass says what is stored of a batch, and which files that gives."""

    pipeline: Pipeline
    dtype: np.dtype  # of the values that are stored
    _extension: Extension | None = None  # with extend=true

    # What a subclass decides.

    @abstractmethod
    def _add_set(self, layout: Layout, read: LedgerResults, to_write: SetToWrite) -> TokenSetInfo:
        """Adds one key's files, its document table and its part of the manifest."""

    def _lack_in(self, counts: Counts) -> str | None:
        """Names what a job with these counts has none of, if that leaves nothing to write."""
        return None if counts.written else "documents"

    def _announcement(self) -> str:
        """Returns a line to log before the work."""
        return ""

    # Before any work.

    def configure(self, settings: RunSettings) -> None:
        if isinstance(settings, JobSettings) and settings.decontaminate and not self.pipeline.is_decontaminating:
            self.pipeline.add_last_text_step(decontaminate(settings))

    def open_folder(self, settings: RunSettings, describe: Callable[[list[InputFile]], OutputFolder]) -> OutputFolder:
        if isinstance(settings, JobSettings) and settings.extend:
            self._extension = Extension(self, describe)
        output = self._extension.output if self._extension else describe(self.inputs)
        problem = problem_with_keys(settings, self.pipeline, output.job.script)
        if problem and not output.same_job_but_for_inputs():  # other keys would make a finished output another job's
            raise UserError(problem)
        return output

    def patterns(self) -> list[str]:
        return [pattern for key in self.pipeline.options.keys for pattern in self.format.patterns(key)]

    def describe(self, manifest: Manifest, folder: Path) -> None:
        from importlib.metadata import version  # it is slow to import

        for step in self.pipeline.steps:
            manifest.versions |= {library: version(library) for library in step.libraries}
            manifest.versions |= step.versions
            manifest.tracked |= step.tracked
        manifest.lineage = lineage_of(manifests_behind(file.path for file in self.inputs))
        decontaminated = self.pipeline.recipe(self.pipeline.options.keys[0]).decontaminated
        if decontaminated and decontaminated.rule:
            manifest.derived["the reading of the evaluation items"] = decontaminated.rule

    def estimate(self, settings: RunSettings, effort: Effort) -> Estimate:
        from lmprep_common.run.sampling import estimate_from_sample  # most starts make no estimate

        if not self._old:
            self.pipeline.check_inputs()
        return estimate_from_sample(self.pipeline, self.dtype, self.format, settings, effort)

    # The work.

    def begin(self, run: Run) -> None:
        if run.world_size == 1 and not self._old:  # several ranks leave this to the estimate before their launch
            try:
                self.pipeline.check_inputs()
            except UserError as error:
                raise UnresumableError(str(error)) from None
        start = work_folder.read_start(run.output.work)
        first = start.batch_bytes if start else None
        if first and first >= _LEAST_BATCH_BYTES and first != self.pipeline.options.batch_bytes:
            log.info("Keeping batch_bytes=%d, with which this job was started.", first)
            self.pipeline.options = dataclasses.replace(self.pipeline.options, batch_bytes=first)

    def do_share(self, run: Run) -> bool:
        return self._batch_runner(run, self._plan(), self._parts(run)).do_share()

    def lay_out(self, run: Run, layout: Layout) -> None:
        plan = self._plan()
        parts = self._parts(run)
        layout.state = self._batch_runner(run, plan, parts).all_entries()
        arrays = self._data_arrays(parts, layout.state)
        columns = self._columns(parts, layout.state)
        layout.backing_arrays = _backing_arrays(arrays, columns)

        files = {input: plan.inputs[input] for input in plan.to_read}
        read = LedgerResults(files, parts, layout.state, arrays, columns, self.pipeline.hash_of, run.verify_all)
        kept = KeptResults(self._old, plan.inputs) if self._old else None
        all_parts: list[InputResults] = [read, kept] if kept else [read]
        keys = self.pipeline.options.keys
        results = Results(all_parts, keys, layout)
        self._check(results, read)

        manifest = layout.manifest
        for input, described in enumerate(manifest.inputs):
            described.crc32 = results.checksum(input)
        new_inputs = [manifest.inputs[input] for input in read.inputs]
        for key, total in zip(keys, results.totals, strict=True):
            recipe = self.pipeline.recipe(key, total.counts)
            if not recipe.edited_by_script:  # or it may have added text that was never checked
                recipe.inherited_decontamination = inherited_decontamination(new_inputs, key, manifest.lineage)
            manifest.recipes.append(recipe)
        if kept:
            kept.add_recipes_to(manifest.recipes)
        results.lay_out(self.format.prefix, functools.partial(self._add_set, layout, read))

    def backing_arrays(self, run: Run, state: np.ndarray) -> list[DiskArray]:
        parts = self._parts(run)
        return _backing_arrays(self._data_arrays(parts, state), self._columns(parts, state))

    def check_can_start_over(self) -> None:
        if self._extension:
            self._extension.check_can_start_over()

    def do_without(self, error: DamagedInputError) -> None:
        assert self._extension  # nothing else reads a finished output
        self._extension.give_up_old_output(error)

    # The finished output.

    def check_finished(self, manifest: Manifest, folder: Path) -> None:
        if not self.pipeline.options.skip_bad and any(info.counts.bad_records for info in manifest.streams):
            raise UserError(f"{folder} is finished, but was made with on_bad_record=skip and left bad records out.")

    def warn_about(self, manifest: Manifest, folder: Path, settings: RunSettings) -> None:
        counts = manifest.total()
        if counts.bad_records:
            listing = folder / manifests.prefixed(self.format.prefix, manifests.BAD_RECORDS)
            warn(f"left out {counted(counts.bad_records, 'bad record')}. See {listing}.")
        if counts.surrogates_replaced:
            warn(f"{counted(counts.surrogates_replaced, 'lone surrogate')} became U+FFFD.")
        self.pipeline.warn_about(manifest)

    @property
    def _old(self) -> OldOutput | None:
        return self._extension.old if self._extension else None

    def _data_arrays(self, parts: Parts, entries: np.ndarray) -> list[DiskArray]:
        dtypes = parts.shape.for_each_array(self.dtype, np.dtype(np.uint8))
        arrays = [parts.array(entries, number, dtype) for number, dtype in enumerate(dtypes)]
        if not self._old:
            return arrays
        return [as_backing_array([new, old], new.dtype) for new, old in zip(arrays, self._old.arrays(), strict=True)]

    def _columns(self, parts: Parts, entries: np.ndarray) -> list[DocumentColumns]:
        keys = range(parts.shape.keys)
        return [DocumentColumns(parts, entries, key, self.dtype, self.format.unit is FileUnit.INPUT) for key in keys]

    def _plan(self) -> WorkPlan:
        inputs = self._extension.inputs if self._extension else self.inputs
        return WorkPlan(inputs, self.pipeline.options, skipped=set(self._old.places) if self._old else ())

    def _parts(self, run: Run) -> Parts:
        return Parts(run.output.work / work_folder.PARTS, self._shape())

    def _shape(self) -> LedgerShape:
        options = self.pipeline.options
        return LedgerShape.of(len(options.keys), self.pipeline.has_mask, options.batch_bytes)

    def _batch_runner(self, run: Run, plan: WorkPlan, parts: Parts) -> BatchRunner:
        return BatchRunner(run, plan, parts, self.pipeline, self.format, self.dtype, self._announcement())

    def _check(self, results: Results, read: LedgerResults) -> None:
        """Refuses results that must not become an output."""
        for key, total in zip(self.pipeline.options.keys, results.totals, strict=True):
            lacking = self._lack_in(total.counts)
            if lacking:
                message = f"The job gave no {lacking} for {key!r}: {total.counts.read:,} records read"
                message += f"{total.counts.drops()}.{self.pipeline.explain_no_tokens(read.metas())}"
                if results.has_bad_records:
                    message += f" The first bad record: {next(results.bad_records()).decode()}"
                raise UnresumableError(message)
            self.pipeline.check_counts(total.counts, 1.0)
        if results.has_bad_records and not self.pipeline.options.skip_bad:
            raise UserError("This job skipped bad records earlier. Finish it with on_bad_record=skip.")
        if self._extension:
            self._extension.check_new_inputs(results.totals[0], read.totals[0])


def _backing_arrays(data_arrays: list[DiskArray], columns: list[DocumentColumns]) -> list[DiskArray]:
    return data_arrays + [array for of_key in columns for array in of_key.backing_arrays]
