"""A job that reads a corpus and encodes it. Its format lays out the tokens."""

from collections.abc import Callable, Sequence
from pathlib import Path

from lmprep_common.formats.format import Format
from lmprep_common.messages import counted, warn
from lmprep_common.reading.docs import Docs
from lmprep_common.run.corpus_job import CorpusJob
from lmprep_common.run.input_tokens import InputTokens, LedgerTokens, add_token_set
from lmprep_common.run.job import Run
from lmprep_common.run.kept_results import OldOutput
from lmprep_common.run.layout import Layout
from lmprep_common.run.ledger_results import LedgerResults
from lmprep_common.run.results import SetToWrite
from lmprep_common.settings import RunSettings, TokenizingSettings
from lmprep_common.steps.source import Reading
from lmprep_common.steps.token_pipeline import TokenPipeline
from lmprep_common.steps.unknown_tokens import is_often_unknown
from lmprep_common.storage.manifest import Counts, JobKind, Manifest, TokenSetInfo


class TextJob(CorpusJob):
    """What `lm.job` makes of a corpus and a format of tokens."""

    kind = JobKind.PREPARE
    pipeline: TokenPipeline
    format: Format

    def __init__(self, reading: Reading, steps: Sequence[Callable[[Docs], Docs]], format: Format) -> None:
        self.inputs = reading.inputs
        self.pipeline = TokenPipeline(reading, steps, format)
        tokenizer = self.pipeline.tokenizer
        self.format = self.pipeline.format
        self.knows_markers = not self.pipeline.contents().has_script_ids
        self.dtype = self.format.dtype(tokenizer.vocab_size, tokenizer.max_id) if tokenizer else self.format.dtype(0, 0)

    def configure(self, settings: RunSettings) -> None:
        super().configure(settings)
        if isinstance(settings, TokenizingSettings):
            self.pipeline.max_unknown_share = settings.max_unknown_share

    def describe(self, manifest: Manifest, folder: Path) -> None:
        from importlib.metadata import version  # it is slow to import

        super().describe(manifest, folder)
        tokenizer = self.pipeline.tokenizer
        if tokenizer:
            manifest.versions[tokenizer.library] = version(tokenizer.library)
            manifest.tokenizer = tokenizer.facts()
        manifest.markers = self.format.stored_markers(self.pipeline.encoder.markers)

    def can_extend(self, old: Manifest) -> bool:
        recipe = old.recipes[0]
        if self.format.is_text:
            return False  # files of text are named after archives' members, which no table records
        if recipe.chunking and recipe.sentences:
            return False  # retmmap's index does not say which sentences make up a document
        return recipe.own_encoding is not None  # or its script may have changed the ids as it wrote them

    def open_old(self, manifest_path: Path, places: list[int]) -> OldOutput:
        from lmprep_common.run.kept_tokens import OldTokens  # only an extension opens finished tokens

        return OldTokens(manifest_path, places, self._shape())

    def lay_out(self, run: Run, layout: Layout) -> None:
        super().lay_out(run, layout)
        if self.pipeline.tokenizer:
            layout.add_tokenizer(self.format.prefix, self.pipeline.tokenizer.saved)

    def warn_about(self, manifest: Manifest, folder: Path, settings: RunSettings) -> None:
        super().warn_about(manifest, folder, settings)
        self.format.warn_about(manifest)
        counts = manifest.total()
        if counts.special_tokens_in_text:
            advice = "" if self.pipeline.has_mask else " See special_tokens."
            times = counted(counts.special_tokens_in_text, "time")
            warn(f"text that spells a special token became that token {times}.{advice}")
        # They were too few to stop the job, or it was finished under another limit.
        if is_often_unknown(counts, 1.0, self.pipeline.max_unknown_share):
            share = counts.unknown_tokens / counts.tokens
            warn(f"{share:.0%} of the tokens are unknown. Does this tokenizer cover the language?")

    def _add_set(self, layout: Layout, read: LedgerResults, to_write: SetToWrite) -> TokenSetInfo:
        parts: list[InputTokens] = [LedgerTokens(read, to_write.key)]
        if not self._old:
            return add_token_set(layout, self.format, to_write, parts, read.table_bytes(to_write.key))
        from lmprep_common.run.kept_tokens import KeptTokens, OldTokens

        assert isinstance(self._old, OldTokens)
        parts.append(KeptTokens(self._old, to_write.key, to_write.sources, layout))
        return add_token_set(layout, self.format, to_write, parts, table_bytes=None)

    def _lack_in(self, counts: Counts) -> str | None:
        if counts.tokens:
            return None
        return "tokens" if self.pipeline.tokenizer else "documents"

    def _announcement(self) -> str:
        tokenizer = self.pipeline.tokenizer
        if not tokenizer:
            return ""
        markers = self.format.stored_markers(self.pipeline.encoder.markers)
        before = ", ".join(f"{tokenizer.id_to_token(token)} ({token})" for token in markers.before)
        after = ", ".join(f"{tokenizer.id_to_token(token)} ({token})" for token in markers.after)
        start = f" before each document: {before};" if before else ""
        return f"Tokenizer {tokenizer.name};{start} after each document: {after or 'nothing'}."
