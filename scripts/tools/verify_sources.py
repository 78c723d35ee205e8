"""Checks tokens against the text they came from. Only the manifest's data is used, never its script text."""

import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from lmprep_common.formats.megatron import Chunking
from lmprep_common.reading.batches import ReadOptions
from lmprep_common.reading.inputs import describe
from lmprep_common.reading.records import Found, Records, SourceDigest
from lmprep_common.running.planning import Plan, Task
from lmprep_common.running.pool import results_of
from lmprep_common.scripts.tools.documents import Documents
from lmprep_common.scripts.tools.verify import Findings
from lmprep_common.text.cleaning import Cleaner
from lmprep_common.text.sentences import sentence_splitter
from lmprep_common.words import counted, some_of

_BATCH_BYTES = 2 << 20


class SourceCheck:
    """Reads each source once, however many splits of an export draw on it."""

    def __init__(self, outputs: list[Documents], samples: int, seed: int, workers: int) -> None:
        self._workers = workers
        self._samples = [(each, sorted({0, each.count - 1, *each.at_random(samples, seed)})) for each in outputs]
        self._texts: dict[int, set[str]] = defaultdict(set)  # by hash, which ignores the spaces around a line

    def run(self, findings: Findings) -> None:
        picked = [(documents, numbers, documents.pick(numbers)) for documents, numbers in self._samples]
        wanted = {int(row["hash"]) for _, _, rows in picked for row in rows}
        ours = self._samples[0][0].manifest["recipes"]
        sources = [source for documents, _ in self._samples for source in documents.sources]
        missing = sorted({s["path"] for s in sources if s["recipe"] is None or not os.path.isfile(s["path"])})
        if missing:
            findings.unchecked.append(f"sources that are gone, or are not text: {some_of(missing)}")
        changed: list[str] = []
        for number, recipe in enumerate(ours):
            present = {s["path"]: s for s in sources if s["recipe"] == number and s["path"] not in missing}
            changed += self._read(list(present.values()), recipe, wanted) if present else []
        if read := {source["path"] for source in sources}.difference(missing):
            problems = [f"{path} has changed since it was tokenized" for path in changed]
            findings.add(f"the text of {counted(len(read), 'source')}", problems)
        for documents, numbers, rows in picked:
            usable = [
                (number, row)
                for number, row in zip(numbers, rows, strict=True)
                if (path := documents.sources[row["source"]]["path"]) in read and path not in changed
            ]
            self._compare(documents, usable, findings)

    def _read(self, sources: list[dict[str, Any]], recipe: dict[str, Any], wanted: set[int]) -> list[str]:
        """Keeps the wanted texts, and returns the sources whose digest differs."""
        options = ReadOptions(batch_bytes=_BATCH_BYTES, skip_bad=True, **recipe["reading"])
        plan = Plan([describe(source["path"], source["format"]) for source in sources], options)

        def work(task: Task) -> Iterator[Any]:
            for number, batch in plan.batches(task):
                records, found = Records(batch, plan.inputs[task.input].path, options), Found()
                documents = records.documents(recipe["key"], found)
                texts = {(found.hashes[-1], text) for text, _ in documents if found.hashes[-1] in wanted}
                yield (task.input, task.segment, number, found.digest(), records.line_count), texts

        pending = [Task(span.input, segment) for span in plan.share(None, 1) for segment in span.segments]
        batches, digests = [], [SourceDigest() for _ in sources]
        with results_of(work, plan.tasks(pending, self._workers), self._workers) as results:
            for batch, texts in filter(None, results):
                batches.append(batch)
                for text_hash, text in texts:
                    self._texts[text_hash].add(text)
        for input, _, _, digest, line_count in sorted(batches):
            digests[input].add(digest, line_count)
        return [s["path"] for s, d in zip(sources, digests, strict=True) if s["digest"] != f"{d.value:016x}"]

    def _compare(self, documents: Documents, sample: list[tuple[int, Any]], findings: Findings) -> None:
        if documents.stream.format == "text" or not documents.entry["markers"]:
            findings.unchecked.append("tokenizing again: the output is text, or its markers are unknown")
            return
        recipes = documents.manifest["recipes"]
        encoder = functools.cache(lambda number: _encoder(documents, recipes[number]))
        problems, edited = [], 0
        for number, row in sample:
            recipe, ids = documents.sources[row["source"]]["recipe"], documents.ids(row)
            if not any(encoder(recipe)(text) == ids for text in self._texts[int(row["hash"])]):
                if recipes[recipe]["edited_by_script"]:
                    edited += 1
                else:
                    problems.append(f"{documents.stream.path}: document {number} is not {documents.origin(row)}")
        if edited:
            findings.unchecked.append(f"{edited} sampled documents that differ: the script edits texts")
        if len(sample) > edited:
            findings.add(f"{len(sample) - edited} documents, tokenized again with the reference libraries", problems)


def _encoder(documents: Documents, recipe: dict[str, Any]) -> Callable[[str], list[int]]:
    tokenizer, markers = documents.open_tokenizer(recipe["special_tokens"]), documents.entry["markers"]
    assert tokenizer
    clean = Cleaner(recipe["ftfy"], recipe["normalizer"], "reference").fix
    split = sentence_splitter(recipe["keep_newlines"]) if recipe.get("sentences") else lambda text: [text]
    chunking = Chunking(**recipe["chunking"]) if recipe.get("chunking") else None

    def encode(text: str) -> list[int]:
        sequences = [ids.tolist() for ids in map(tokenizer.encode, split(clean(text))) if len(ids)] or [[]]
        sequences[0] = markers["before"] + sequences[0]
        sequences[-1] = sequences[-1] + markers["after"]
        if chunking:
            sequences = [chunking.pad(np.array(ids)).tolist() for ids in sequences]
        return [token for ids in sequences for token in ids]

    return encode
