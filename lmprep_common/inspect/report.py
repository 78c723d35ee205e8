"""One self-contained HTML page about outputs."""

import json
import os
import re
from collections import Counter
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from lmprep_common import UserError
from lmprep_common.inspect import dropped, show, summary
from lmprep_common.messages import printable
from lmprep_common.settings import ToolSettings, flatten
from lmprep_common.storage.manifest import MANIFEST, MarkerIds
from lmprep_common.tokens.documents import Documents, paths_of
from lmprep_common.tokens.finished import find_streams

LENGTH_EDGES = np.ceil(2 ** np.append(0, np.arange(1, 32.5, 0.5)))
MOST_DECODED, MOST_SHOWN = 20_000, 150  # tokens of one document
MOST_CHARACTERS = 600  # of a dropped one

Drops = dict[str, dict[str, str | None]]  # by reason and origin, the text if it could be read back


def outputs_of(settings: ToolSettings) -> list[Documents]:
    """A folder of outputs, such as a sweep leaves, stands for all of them."""
    paths = [path for given in paths_of(settings.input) for path in _outputs_at(given)]
    return [Documents(stream, settings.tokenizer) for path in paths for stream in find_streams(path, settings.dtype)]


def measure(documents: Documents, samples: int, shown: int, seed: int) -> dict[str, Any]:
    lengths, by_input = np.zeros(len(LENGTH_EDGES) - 1, np.int64), np.zeros(len(documents.origins), np.int64)
    for rows in documents.rows():
        lengths += np.histogram(rows["length"], LENGTH_EDGES)[0]
        np.add.at(by_input, rows["source"], rows["length"].astype(np.int64))
    inputs: Counter[str] = Counter()
    for source, tokens in zip(documents.origins, by_input.tolist(), strict=True):
        inputs[source.path] += tokens
    sample = documents.pick(documents.at_random(samples, seed))
    sizes = [size for row in sample if documents.tokenizer and (size := _bytes_and_tokens(documents, row))[1]]
    return summary.of_finished(documents) | {
        "folder": str(documents.stream.folder),
        "split": documents.stream.entry and documents.stream.entry.name,
        "lengths": lengths,
        "inputs": inputs,
        "ratios": [size / tokens for size, tokens in sizes],
        "bytes_a_token": sum(size for size, _ in sizes) / sum(tokens for _, tokens in sizes) if sizes else None,
        "settings": flatten(documents.stream.manifest.settings if documents.stream.manifest else {}),
        "examples": [
            {
                "origin": printable(documents.origin(row)),
                "length": int(row["length"]),
                "text": printable(
                    show.excerpt(documents, show.passage_of(documents, None, row, [_head(row, MOST_SHOWN)]))
                ),
            }
            for row in sample[:shown]
        ],
    }


def _head(row: Any, most: int) -> tuple[int, int]:
    return int(row["start"]), int(row["start"]) + min(int(row["length"]), most)


def drops_of(outputs: list[Documents], count: int) -> Drops:
    drops: Drops = {}
    for record in dropped.samples_of([documents.stream for documents in outputs], count):
        text = record["text"]
        text = text and printable(text[:MOST_CHARACTERS]) + " [...]" * (len(text) > MOST_CHARACTERS)
        drops.setdefault(printable(record["reason"]), {})[dropped.as_text(record)] = text
    return drops


def _bytes_and_tokens(documents: Documents, row: Any) -> tuple[int, int]:
    """Of a document's text, without markers and padding."""
    markers, facts = documents.markers or MarkerIds([], []), documents.facts
    not_text = {*markers.before, *markers.after, *([facts.eos_id, facts.pad_id] if facts else [])}
    ids = [token for token in show.ids_at(documents, *_head(row, MOST_DECODED)) if token not in not_text]
    return len(show.decoded(documents, ids).encode()), len(ids)


def _outputs_at(path: str) -> list[str]:
    inner = sorted({str(manifest.parent) for manifest in Path(path).glob(f"*/*{MANIFEST}")})
    return inner if inner and not any(Path(path).glob(f"*{MANIFEST}")) else [path]


def _by_numbers(name: str) -> list[Any]:
    """So that a sweep's weight=5 comes before its weight=10."""
    parts = re.split(r"(\d+(?:\.\d+)?(?:e[-+]?\d+)?)", name)
    return [float(part) if place % 2 else part for place, part in enumerate(parts)]


def page(outputs: list[dict[str, Any]], drops: Drops) -> str:
    """Of what `measure` gave, side by side."""
    import jinja2

    try:
        from lmprep_common.inspect.plots import plots_of
    except ModuleNotFoundError as error:
        raise UserError(f"The report needs {error.name}: pip install 'lmprep[report]'") from None
    folders = [output["folder"] for output in outputs]
    root = os.path.dirname(folders[0]) if len(set(folders)) == 1 else os.path.commonpath(folders)
    for output, folder in zip(outputs, folders, strict=True):
        output["name"] = printable(os.path.relpath(folder if folders.count(folder) == 1 else output["path"], root))
    outputs = sorted(outputs, key=lambda output: _by_numbers(output["name"]))
    keys = sorted({key for output in outputs for key in output["settings"]})
    values = {key: [json.dumps(o["settings"].get(key), ensure_ascii=False) for o in outputs] for key in keys}
    lineage: dict[str, tuple[Any, list[str]]] = {}  # a sweep's outputs share their earlier jobs
    for output in outputs:
        for job in output["lineage"] or []:
            lineage.setdefault(repr(job), (job, []))[1].append(output["name"])
    template = files("lmprep_common.inspect").joinpath("report.html").read_text("utf-8")
    return jinja2.Template(template, autoescape=True).render(
        outputs=outputs,
        lineage=lineage.values(),
        drops=drops,
        plots=plots_of(outputs, LENGTH_EDGES),
        settings={key: row for key, row in values.items() if len(outputs) == 1 or len(set(row)) > 1},
    )
