"""One self-contained HTML page about outputs."""

import json
import os
from collections import Counter
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from lmprep_common import UserError
from lmprep_common.outputs import summary
from lmprep_common.outputs.documents import Documents, paths_of
from lmprep_common.outputs.finished import find_streams
from lmprep_common.settings import ToolSettings, flatten
from lmprep_common.storage.manifest import MANIFEST, MarkerIds
from lmprep_common.words import printable

LENGTH_EDGES = np.unique(np.ceil(2 ** np.arange(0, 32.5, 0.5)))
MOST_DECODED, MOST_SHOWN = 20_000, 150  # tokens of one document


def outputs_of(settings: ToolSettings) -> list[Documents]:
    """A folder of outputs, such as a sweep leaves, stands for all of them."""
    paths = [path for given in paths_of(settings.input) for path in _outputs_at(given)]
    return [Documents(stream, settings.tokenizer) for path in paths for stream in find_streams(path)]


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
        "lengths": lengths,
        "inputs": inputs,
        "ratios": [size / tokens for size, tokens in sizes],
        "bytes_a_token": sum(size for size, _ in sizes) / sum(tokens for _, tokens in sizes) if sizes else None,
        "settings": flatten(documents.stream.manifest.settings if documents.stream.manifest else {}),
        "examples": [
            {
                "origin": printable(documents.origin(row)),
                "length": int(row["length"]),
                "text": printable(documents.decode(documents.ids(row, MOST_SHOWN)))
                + " […]" * int(row["length"] > MOST_SHOWN),
            }
            for row in sample[:shown]
        ],
    }


def _bytes_and_tokens(documents: Documents, row: Any) -> tuple[int, int]:
    """Of a document's text, without markers and padding."""
    markers, facts = documents.markers or MarkerIds([], []), documents.facts
    not_text = {*markers.before, *markers.after, *([facts.eos_id, facts.pad_id] if facts else [])}
    ids = [token for token in documents.ids(row, MOST_DECODED) if token not in not_text]
    return len(documents.decode(ids).encode()), len(ids)


def _outputs_at(path: str) -> list[str]:
    inner = sorted({str(manifest.parent) for manifest in Path(path).glob(f"*/*{MANIFEST}")})
    return inner if inner and not any(Path(path).glob(f"*{MANIFEST}")) else [path]


def page(outputs: list[dict[str, Any]]) -> str:
    """Of what `measure` gave, side by side."""
    try:
        import jinja2

        from lmprep_common.outputs.plots import plots_of
    except ModuleNotFoundError as error:
        raise UserError(f"The report needs {error.name}. In the checkout: pip install -e '.[report]'.") from None
    folders = [output["folder"] for output in outputs]
    root = os.path.dirname(folders[0]) if len(set(folders)) == 1 else os.path.commonpath(folders)
    for output, folder in zip(outputs, folders, strict=True):
        output["name"] = printable(os.path.relpath(folder if folders.count(folder) == 1 else output["path"], root))
    keys = sorted({key for output in outputs for key in output["settings"]})
    values = {key: [json.dumps(o["settings"].get(key), ensure_ascii=False) for o in outputs] for key in keys}
    template = files("lmprep_common.outputs").joinpath("report.html").read_text("utf-8")
    return jinja2.Template(template, autoescape=True).render(
        outputs=outputs,
        plots=plots_of(outputs, LENGTH_EDGES),
        settings={key: row for key, row in values.items() if len(outputs) == 1 or len(set(row)) > 1},
    )
