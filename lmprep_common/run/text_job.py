"""A job that reads a corpus. Every batch goes through its steps in a worker, and its format lays out the files."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from lmprep_common import UserError
from lmprep_common.formats.documents import manifests_behind
from lmprep_common.formats.format import FileUnit, Format
from lmprep_common.identity.inputs import input_changes
from lmprep_common.messages import counted, some_of, warn
from lmprep_common.reading.docs import Docs
from lmprep_common.reading.files import InputFile
from lmprep_common.run import work_folder
from lmprep_common.run.batch_runner import BatchRunner
from lmprep_common.run.copy_plan import DamagedInputError
from lmprep_common.run.deleted_inputs import deleted_inputs
from lmprep_common.run.document_columns import DocumentColumns
from lmprep_common.run.estimate import Effort, Estimate
from lmprep_common.run.extension import KeptResults, OldOutput
from lmprep_common.run.folder import OutputFolder
from lmprep_common.run.job import Job, Run, UnresumableError
from lmprep_common.run.layout import Layout
from lmprep_common.run.ledger import LedgerShape, Parts
from lmprep_common.run.ledger_results import LedgerResults
from lmprep_common.run.results import InputResults, KeyTotals, Results
from lmprep_common.run.sampling import estimate_from_sample
from lmprep_common.run.work_plan import WorkPlan
from lmprep_common.settings import JobSettings, RunSettings
from lmprep_common.steps.decontamination import decontaminate
from lmprep_common.steps.pipeline import Pipeline
from lmprep_common.steps.source import Reading
from lmprep_common.steps.step import SelfEncoding
from lmprep_common.storage import manifest as manifests
from lmprep_common.storage.disk_array import DiskArray
from lmprep_common.storage.lineage import lineage_of
from lmprep_common.storage.manifest import JobKind, Manifest
from lmprep_common.tokens.finding import token_sets_of

log = logging.getLogger(__name__)

_LEAST_BATCH_BYTES = 1024
_HIGH_UNKNOWN_SHARE = 0.02


class TextJob(Job):
    def __init__(self, reading: Reading, steps: Sequence[Callable[[Docs], Docs]], format: Format) -> None:
        self.inputs = reading.inputs
        self.pipeline = Pipeline(reading, steps, format)
        tokenizer = self.pipeline.tokenizer
        if not tokenizer and format.holds_tokens:
            raise UserError(f"Give lm.encode_with the tokenizer, whose size decides the dtype of {format.name}.")
        self.format = format.check(self.pipeline.contents())
        self.dtype = self.format.dtype(tokenizer.vocab_size, tokenizer.max_id) if tokenizer else self.format.dtype(0, 0)
        self._extends = False
        self._deleted: list[InputFile] = []  # inputs whose tokens exist only in the old output
        self._all_inputs = self.inputs  # with those
        self._old: OldOutput | None = None

    # Before any work.

    def configure(self, settings: RunSettings) -> None:
        self.pipeline.check_settings(settings)
        if not isinstance(settings, JobSettings):
            return
        self._extends = settings.extend
        if settings.decontaminate and not self.pipeline.is_decontaminating:
            self.pipeline = self.pipeline.with_step_before_encoder(decontaminate(settings))

    def patterns(self) -> list[str]:
        return [pattern for key in self.pipeline.options.keys for pattern in self.format.patterns(key)]

    def describe(self, manifest: Manifest, folder: Path) -> None:
        from importlib.metadata import version  # it is slow to import

        tokenizer = self.pipeline.tokenizer
        for step in self.pipeline.steps:
            manifest.versions |= {library: version(library) for library in step.libraries}
            manifest.versions |= step.versions
            manifest.tracked |= step.tracked
        if tokenizer:
            manifest.versions[tokenizer.library] = version(tokenizer.library)
            manifest.tokenizer = tokenizer.facts()
        manifest.markers = self.format.stored_markers(self.pipeline.encoder.markers)
        if isinstance(self.format, SelfEncoding):
            manifest.kind = JobKind.FILTER
        manifest.lineage = lineage_of(manifests_behind(file.path for file in self._all_inputs))
        manifest.user_steps = self.pipeline.user_steps

    def inputs_to_record(self, output: OutputFolder) -> list[InputFile]:
        old = output.same_job_but_for_inputs() if self._extends else None
        self._deleted = deleted_inputs(old, output.job) if old else []
        if self._deleted:
            self._all_inputs = sorted([*self.inputs, *self._deleted], key=lambda file: file.path)
        return self._all_inputs

    def build_on(self, output: OutputFolder) -> None:
        old = output.extendable() if self._extends else None
        if old and self._can_be_taken_apart(old):
            places = input_changes(old, output.job).kept
            if self._deleted or self._was_made_as_today(old, places, output):
                self._old = OldOutput(token_sets=token_sets_of(output.manifest_path), places=places)
                log.info("Keeping the tokens of %s.", counted(len(places), "input"))
        elif self._deleted:
            self._refuse_to_lose_deleted(output)
        elif old:
            log.info("This output cannot be taken apart, so all inputs are read again.")

    def estimate(self, settings: RunSettings, effort: Effort) -> Estimate:
        return estimate_from_sample(self.pipeline, self.dtype, self.format, settings, effort)

    # The work.

    def begin(self, run: Run) -> None:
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
        arrays = self._token_arrays(parts, layout.state)
        columns = self._columns(parts, layout.state)
        layout.backing_arrays = _backing_arrays(arrays, columns)

        files = {input: plan.inputs[input] for input in plan.to_read}
        read = LedgerResults(files, parts, layout.state, arrays, columns, run.verify_all)
        kept = KeptResults(self._old, self._all_inputs, layout) if self._old else None
        all_parts: list[InputResults] = [read, kept] if kept else [read]
        keys = self.pipeline.options.keys
        results = Results(all_parts, keys, layout)
        self._check(results, read)

        for key, total in zip(keys, results.totals, strict=True):
            layout.manifest.recipes.append(self.pipeline.recipe(key, total.counts.edited_by_script > 0))
        if kept:
            kept.add_recipes_to(layout.manifest.recipes)
        results.lay_out(self.format)
        if self.pipeline.tokenizer:
            layout.add_tokenizer(self.format.prefix, self.pipeline.tokenizer.saved)

    def backing_arrays(self, run: Run, state: np.ndarray) -> list[DiskArray]:
        parts = self._parts(run)
        return _backing_arrays(self._token_arrays(parts, state), self._columns(parts, state))

    def check_can_start_over(self, output: OutputFolder) -> None:
        if self._deleted and not output.manifest():
            raise UserError(
                f"The work in {output.work} is damaged, but holds the only tokens of {self._deleted_names()}, so it "
                "is left as it is. Bring those inputs back, and the same command finishes."
            )

    def give_up_input(self, error: DamagedInputError, settings: RunSettings) -> None:
        problem = f"The output that is to be extended is damaged: {error.problem}."
        if self._deleted:
            raise UserError(f"{problem} Restore that file from a copy, since {self._deleted_names()} cannot be read.")
        if not settings.overwrite:
            raise UserError(f"{problem} Add overwrite=true to read all inputs again.")
        self._old = None

    # The finished output.

    def check_finished(self, manifest: Manifest, folder: Path) -> None:
        if not self.pipeline.options.skip_bad and any(info.counts.bad_records for info in manifest.streams):
            raise UserError(f"{folder} is finished, but was made with on_bad_record=skip and left bad records out.")
        self.pipeline.check_finished(manifest, folder)

    def warn_about(self, manifest: Manifest, folder: Path, settings: RunSettings) -> None:
        counts = manifests.Counts()
        for info in manifest.streams:
            counts.add(info.counts)
        if counts.bad_records:
            listing = folder / manifests.prefixed(self.format.prefix, manifests.BAD_RECORDS)
            warn(f"left out {counted(counts.bad_records, 'bad record')}. See {listing}.")
        if counts.surrogates_replaced:
            warn(f"{counted(counts.surrogates_replaced, 'lone surrogate')} became U+FFFD.")
        if counts.special_tokens_in_text:
            advice = "" if self.pipeline.encoder.has_mask else " See special_tokens."
            times = counted(counts.special_tokens_in_text, "time")
            warn(f"text that spells a special token became that token {times}.{advice}")
        if counts.unknown_tokens > _HIGH_UNKNOWN_SHARE * counts.tokens:
            share = counts.unknown_tokens / counts.tokens
            warn(f"{share:.0%} of the tokens are unknown. Does this tokenizer cover the language?")
        self.pipeline.warn_about(manifest)

    def _can_be_taken_apart(self, old: Manifest) -> bool:
        recipe = old.recipes[0]
        if not self.format.holds_tokens and not isinstance(self.format, SelfEncoding):
            return False  # files of text are named after archives' members, which no table records
        if recipe.chunking and recipe.sentences:
            return False  # retmmap's index does not say which sentences make up a document
        return recipe.own_encoding is not None  # or its script may have changed the ids as it wrote them

    def _was_made_as_today(self, old: Manifest, places: list[int], output: OutputFolder) -> bool:
        """Refuses old tokens that their inputs would no longer give, unless the output may be replaced."""
        old_inputs = [self._all_inputs[place] for place in places]
        try:
            Pipeline(Reading(old_inputs, self.pipeline.options), self.pipeline.steps).check_finished(old, output.folder)
        except UserError:
            if not output.overwrite:
                raise
            return False
        return True

    def _refuse_to_lose_deleted(self, output: OutputFolder) -> None:
        """The job cannot take the deleted inputs' tokens from the old output. It can only finish what has them."""
        if (work_folder.has_plan(output.work) and not output.manifest()) or output.finished():
            return
        problem = "An earlier extension is unfinished. Finish it first, with the inputs that it had."
        if output.manifest():
            problem = f"It cannot be extended: {output.why_not_extendable() or 'its files cannot be taken apart'}."
        raise UserError(
            f"{output.folder} holds the only tokens of {self._deleted_names()}. {problem} "
            "The new inputs can go to an output_dir of their own, and export_tokens.py joins the two."
        )

    def _deleted_names(self) -> str:
        return some_of([file.path for file in self._deleted], 2)

    def _array_dtypes(self) -> list[np.dtype]:
        of_key = [self.dtype]
        if self.pipeline.encoder.has_mask:
            of_key.append(np.dtype(np.uint8))
        return of_key * len(self.pipeline.options.keys)

    def _token_arrays(self, parts: Parts, entries: np.ndarray) -> list[DiskArray]:
        arrays = [parts.array(entries, number, dtype) for number, dtype in enumerate(self._array_dtypes())]
        return self._old.appended_to(arrays) if self._old else arrays

    def _columns(self, parts: Parts, entries: np.ndarray) -> list[DocumentColumns]:
        keys = range(len(self.pipeline.options.keys))
        return [DocumentColumns(parts, entries, key, self.dtype, self.format.unit is FileUnit.INPUT) for key in keys]

    def _plan(self) -> WorkPlan:
        return WorkPlan(self._all_inputs, self.pipeline.options, skipped=set(self._old.places) if self._old else ())

    def _parts(self, run: Run) -> Parts:
        options = self.pipeline.options
        shape = LedgerShape(keys=len(options.keys), arrays=len(self._array_dtypes()), batch_bytes=options.batch_bytes)
        return Parts(run.output.work / work_folder.PARTS, shape)

    def _batch_runner(self, run: Run, plan: WorkPlan, parts: Parts) -> BatchRunner:
        return BatchRunner(run, plan, parts, self.pipeline, self.format, self.dtype)

    def _check(self, results: Results, read: LedgerResults) -> None:
        """Refuses results that must not become an output."""
        for key, total in zip(self.pipeline.options.keys, results.totals, strict=True):
            if not total.counts.tokens:
                nothing = "no tokens" if self.format.holds_tokens else "no documents"
                message = f"The job gave {nothing} for {key!r}: {total.counts.read:,} records read"
                message += f"{total.counts.drops()}.{self.pipeline.explain_no_tokens(read.metas())}"
                if results.has_bad_records:
                    message += f" The first bad record: {next(results.bad_records()).decode()}"
                raise UnresumableError(message)
            self.pipeline.check_counts(total.counts, 1.0)
        if results.has_bad_records and not self.pipeline.options.skip_bad:
            raise UserError("This job skipped bad records earlier. Finish it with on_bad_record=skip.")
        self._refuse_deleted_read_again(results.totals[0], read.totals[0])

    def _refuse_deleted_read_again(self, of_all: KeyTotals, of_new: KeyTotals) -> None:
        """An input that seems deleted may have been renamed or compressed, and then seems new as well."""
        paths = {file.path for file in self._deleted}
        deleted = {each.digest: each for each in of_all.sources.values() if each.path in paths and each.documents}
        for source in of_new.sources.values():
            if source.digest in deleted:
                raise UnresumableError(
                    f"{source.path} holds the same texts as {deleted[source.digest].path}, whose tokens are in the "
                    "output, so they would be there twice. Leave it out of input, or undo the change."
                )


def _backing_arrays(token_arrays: list[DiskArray], columns: list[DocumentColumns]) -> list[DiskArray]:
    return token_arrays + [array for of_key in columns for array in of_key.backing_arrays]
