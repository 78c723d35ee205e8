"""Checks tokens against the text they came from. Only the manifest's data is used, never its script text."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from lmprep_common import UserError
from lmprep_common.chat.step import chat_from_recipe
from lmprep_common.formats.megatron import Chunking
from lmprep_common.inspect.verify import Findings
from lmprep_common.messages import counted, some_of
from lmprep_common.reading.batches import ReadOptions
from lmprep_common.reading.docs import Docs
from lmprep_common.reading.inputs import InputFile, describe
from lmprep_common.reading.records import Records, SourceDigest
from lmprep_common.run.pool import run_tasks, yielding
from lmprep_common.run.work_plan import Task, WorkPlan
from lmprep_common.storage.manifest import Recipe, Source
from lmprep_common.text.cleaner import Cleaner
from lmprep_common.text.sentences import sentence_splitter
from lmprep_common.tokens.documents import Documents

_BATCH_BYTES = 2 << 20


class SourceCheck:
    """Reads each source once, however many splits of an export draw on it."""

    def __init__(self, outputs: list[Documents], samples: int, seed: int, workers: int) -> None:
        self._workers, self._recipes = workers, outputs[0].recipes
        self._samples = [(each, sorted({0, each.count - 1, *each.at_random(samples, seed)})) for each in outputs]
        self._texts: dict[int, set[str]] = defaultdict(set)  # by hash, which ignores the spaces around a line

    def run(self, findings: Findings) -> None:
        picked = [(documents, numbers, documents.pick(numbers)) for documents, numbers in self._samples]
        wanted = np.array([row["hash"] for _, _, rows in picked for row in rows], np.uint64)
        sources = [source for documents, _ in self._samples for source in documents.origins]
        self._files = {(s.path, s.format): _described(s) for s in sources}
        missing = sorted({path for (path, _), file in self._files.items() if not file})
        if missing:
            findings.unchecked.append(f"sources that are gone, or are not text: {some_of(missing)}")
        changed: list[str] = []
        for number, recipe in enumerate(self._recipes):
            present = {s.path: s for s in sources if s.recipe == number and s.path not in missing}
            changed += self._read(list(present.values()), recipe, wanted) if present else []
        if read := {source.path for source in sources}.difference(missing):
            problems = [f"{path} has changed since it was tokenized" for path in changed]
            findings.add(f"the text of {counted(len(read), 'source')}", problems)
        for documents, numbers, rows in picked:
            usable = [
                (number, row)
                for number, row in zip(numbers, rows, strict=True)
                if (path := documents.origins[row["source"]].path) in read and path not in changed
            ]
            self._compare(documents, usable, findings)

    def _read(self, sources: list[Source], recipe: Recipe, wanted: np.ndarray) -> list[str]:
        """Keeps the wanted texts, and returns the sources whose digest differs."""
        options = ReadOptions(batch_bytes=_BATCH_BYTES, skip_bad=True, **recipe.reading)
        plan = WorkPlan([file for s in sources if (file := self._files[s.path, s.format])], options)

        def work(task: Task) -> Iterator[Any]:
            for number, batch in plan.batches(task):
                records = Records(batch, plan.inputs[task.input].path, options)
                found = records.select(recipe.key)
                hashes = np.asarray(found.hashes, np.uint64)
                texts = [(int(hashes[n]), found.texts[n]) for n in np.flatnonzero(np.isin(hashes, wanted)).tolist()]
                yield (task.input, task.segment, number, found.digest(), records.line_count), texts

        pending = [Task(span.input, segment) for span in plan.shares(1)[0] for segment in span.segments]
        batches, digests = list[Any](), [SourceDigest() for _ in sources]

        def receive(result: Any) -> None:
            if result:
                batches.append(result[0])
                for text_hash, text in result[1]:
                    self._texts[text_hash].add(text)

        run_tasks(yielding(work), plan.tasks(pending, self._workers), self._workers, receive)
        for input, _, _, digest, line_count in sorted(batches):
            digests[input].add(digest, line_count)
        return [s.path for s, d in zip(sources, digests, strict=True) if s.digest != f"{d.value:016x}"]

    def _compare(self, documents: Documents, sample: list[tuple[int, Any]], findings: Findings) -> None:
        if not documents.stream.kind.holds_tokens or not documents.markers:
            findings.unchecked.append("tokenizing again: the output is text, or its markers are unknown")
            return
        recipes = self._recipes
        encoder = functools.cache(lambda number: _encoder(documents, recipes[number]))
        problems, edited = [], 0
        for number, row in sample:
            recipe, ids = documents.origins[row["source"]].recipe, documents.ids(row)
            assert recipe is not None
            masks, start = documents.stream.mask, int(row["start"])
            mask = [1] * len(ids) if masks is None else masks.read(start, start + len(ids)).tolist()
            stored = [(ids, mask)]
            if recipes[recipe].chat and (ids[-1:], mask[-1:]) == (documents.markers.after, [0]):  # added by an export
                stored.append((ids[:-1], mask[:-1]))
            if not any(encoder(recipe)(text) in stored for text in self._texts[int(row["hash"])]):
                if recipes[recipe].edited_by_script or recipes[recipe].own_encoding is not False:
                    edited += 1
                else:
                    problems.append(f"{documents.stream.path}: document {number} is not {documents.origin(row)}")
        if edited:
            findings.unchecked.append(
                f"{edited} sampled documents that differ: the script edits texts or has its own encoding"
            )
        if len(sample) > edited:
            findings.add(f"{len(sample) - edited} documents, tokenized again with the reference libraries", problems)


def _described(source: Source) -> InputFile | None:
    with suppress(OSError, UserError):
        return None if source.recipe is None else describe(source.path, source.format)
    return None


def _encoder(documents: Documents, recipe: Recipe) -> Callable[[str], tuple[list[int], list[int]]]:
    """From a text to its ids and their mask. Plain text is trained on throughout."""
    tokenizer, markers = documents.open_tokenizer(recipe.special_tokens or "match"), documents.markers
    assert tokenizer and markers
    clean = Cleaner(recipe.ftfy, recipe.normalizer, "reference").fix
    split = sentence_splitter(recipe.keep_newlines) if recipe.sentences else lambda text: [text]
    chunking = Chunking(**recipe.chunking) if recipe.chunking else None
    chat = chat_from_recipe(tokenizer, **recipe.chat) if recipe.chat else None

    def encode(text: str) -> tuple[list[int], list[int]]:
        if chat:
            docs = chat(Docs([clean(text)], np.arange(1), [{}]))
            return np.asarray(docs.ids).tolist(), np.asarray(docs.mask).tolist()
        sequences = [ids.tolist() for ids in map(tokenizer.encode, split(clean(text))) if len(ids)] or [[]]
        sequences[0] = markers.before + sequences[0]
        sequences[-1] = sequences[-1] + markers.after
        if chunking:
            sequences = [chunking.pad(np.array(ids)).tolist() for ids in sequences]
        joined = [token for ids in sequences for token in ids]
        return joined, [1] * len(joined)

    return encode
