"""All that `extend=true` decides: which inputs' tokens are taken from the finished output, and what is refused."""

import logging
from abc import abstractmethod
from collections.abc import Callable
from pathlib import Path

from lmprep_common import UserError, older_rules
from lmprep_common.identity.inputs import input_changes
from lmprep_common.messages import counted, some_of
from lmprep_common.reading.files import InputFile
from lmprep_common.run import work_folder
from lmprep_common.run.copy_plan import DamagedInputError
from lmprep_common.run.deleted_inputs import deleted_inputs
from lmprep_common.run.folder import OutputFolder
from lmprep_common.run.job import Job, UnresumableError
from lmprep_common.run.kept_results import OldOutput
from lmprep_common.run.results import KeyTotals
from lmprep_common.storage import manifest as manifests
from lmprep_common.storage.manifest import Manifest

log = logging.getLogger(__name__)


class ExtendableJob(Job):
    """What `Extension` asks of a job."""

    @abstractmethod
    def open_old(self, manifest_path: Path, places: list[int]) -> OldOutput:
        """Opens the output that is to be extended. `places` has the number that each of its inputs has in the job."""

    def can_extend(self, old: Manifest) -> bool:
        """Tells whether what each input gave can be taken out of a finished output of this job."""
        return True


class Extension:
    """`describe` gives the job's folder, with the job described as having these inputs."""

    def __init__(self, job: ExtendableJob, describe: Callable[[list[InputFile]], OutputFolder]) -> None:
        self.output = describe(job.inputs)
        self.inputs = job.inputs  # with those that are deleted
        self.old: OldOutput | None = None  # None if every input is read
        earlier = self.output.same_job_but_for_inputs()
        self._deleted = deleted_inputs(earlier, self.output.job) if earlier else []
        if earlier and self._deleted:
            self.inputs = sorted([*job.inputs, *self._deleted], key=lambda file: file.path)
            self.output = describe(self.inputs)
            lineage = self.output.job.lineage
            lineage[:0] = [each for each in earlier.lineage if each not in lineage]

        manifest = self.output.extendable()
        if manifest and job.can_extend(manifest):
            self._keep(manifest, job)
        elif self._deleted:
            self._refuse_to_lose_deleted()
        elif manifest:
            log.info("This output cannot be taken apart, so all inputs are read again.")

    def check_new_inputs(self, of_all: KeyTotals, of_new: KeyTotals) -> None:
        """An input that seems deleted may have been renamed or compressed, and then seems new as well."""
        paths = {file.path for file in self._deleted}
        deleted = {each.digest: each for each in of_all.sources.values() if each.path in paths and each.documents}
        for source in of_new.sources.values():
            if source.digest in deleted:
                raise UnresumableError(
                    f"{source.path} holds the same texts as {deleted[source.digest].path}, whose tokens are in the "
                    "output, so they would be there twice. Leave it out of input, or undo the change."
                )

    def check_can_start_over(self) -> None:
        """Refuses to have a damaged plan thrown away, if its files could not be made again."""
        if self._deleted and not self.output.manifest():
            raise UserError(
                f"The work in {self.output.work} is damaged, but holds the only tokens of {self._deleted_names()}, "
                "so it is left as it is. Bring those inputs back, and the same command finishes."
            )

    def give_up_old_output(self, error: DamagedInputError) -> None:
        """Has every input read after all, or refuses."""
        problem = f"The output that is to be extended is damaged: {error.problem}."
        if self._deleted:
            raise UserError(f"{problem} Restore that file from a copy, since {self._deleted_names()} cannot be read.")
        if not self.output.overwrite:
            raise UserError(f"{problem} Add overwrite=true to read all inputs again.")
        self.old = None

    def _keep(self, manifest: Manifest, job: ExtendableJob) -> None:
        """Keeps the old tokens, unless their inputs might no longer give them."""
        places = input_changes(manifest, self.output.job).kept
        try:
            self._require_same_libraries(manifest)
            if not self._deleted:
                old_inputs = [self.inputs[place] for place in places]
                older_rules.require_same_bytes(manifest, self.output, job, old_inputs)
        except UserError:
            if self._deleted or not self.output.overwrite:
                raise
            return
        self.old = job.open_old(self.output.manifest_path, places)
        log.info("Keeping the tokens of %s.", counted(len(places), "input"))

    def _require_same_libraries(self, old: Manifest) -> None:
        """The tokenizer's library is exempt, since its ids follow from the tokenizer's file."""
        now = self.output.job.versions
        for library in sorted(old.versions.keys() & now.keys()):
            if old.versions[library] == now[library] or (old.tokenizer and library == old.tokenizer.library):
                continue
            way_out = "add overwrite=true to read all inputs again"
            if self._deleted:
                way_out = "give the new inputs an output_dir of their own"
            raise UserError(
                f"{self.output.folder} was made with {library} {old.versions[library]}, and {now[library]} may treat "
                f"the new inputs differently. Go back to that version, or {way_out}."
            )

    def _refuse_to_lose_deleted(self) -> None:
        """The job cannot take the deleted inputs' tokens from the old output. It can only finish what has them."""
        output = self.output
        old = output.manifest()
        if (not old and work_folder.has_plan(output.work)) or output.finished():
            return
        problem = "An earlier extension is unfinished. Finish it first, with the inputs that it had."
        if old:
            causes = manifests.missing_or_resized(old, output.folder) + input_changes(old, output.job).changed
            problem = f"It cannot be extended: {some_of(causes) or 'its files cannot be taken apart'}."
        raise UserError(
            f"{output.folder} holds the only tokens of {self._deleted_names()}. {problem} "
            "The new inputs can go to an output_dir of their own, and export_tokens.py joins the two."
        )

    def _deleted_names(self) -> str:
        return some_of([file.path for file in self._deleted], 2)
