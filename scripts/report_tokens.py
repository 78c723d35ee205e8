"""One self-contained HTML page about an output, or about several side by side.

    python scripts/report_tokens.py input=DIR
    python scripts/report_tokens.py input=outputs/filter_example output_file=sweep.html

A folder of outputs, such as a sweep leaves, stands for all of them. It needs the `report` extra.
"""

import json
import logging
import os
from collections import Counter
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from lmprep_common import UserError
from lmprep_common.command.main import run_tool
from lmprep_common.formats.finished import find_streams
from lmprep_common.formats.manifest import MANIFEST
from lmprep_common.running.output import Script, flatten
from lmprep_common.scripts.tools import summary
from lmprep_common.scripts.tools.documents import Documents, paths_of
from lmprep_common.settings import ToolSettings, at_least
from lmprep_common.words import printable

log = logging.getLogger(__name__)

LENGTH_EDGES = np.unique(np.ceil(2 ** np.arange(0, 32.5, 0.5)))
MOST_DECODED, MOST_SHOWN = 20_000, 150  # tokens of one document


@dataclass(kw_only=True)
class Settings(ToolSettings):
    """The defaults of these are in conf/report_tokens.yaml."""

    output_file: str
    random_seed: int
    samples: int = at_least(1)
    count: int = at_least(0)


def measure(documents: Documents, settings: Settings) -> dict[str, Any]:
    lengths, by_input = np.zeros(len(LENGTH_EDGES) - 1, np.int64), np.zeros(len(documents.sources), np.int64)
    for rows in documents.rows():
        lengths += np.histogram(rows["length"], LENGTH_EDGES)[0]
        np.add.at(by_input, rows["source"], rows["length"].astype(np.int64))
    inputs: Counter[str] = Counter()
    for source, tokens in zip(documents.sources, by_input.tolist(), strict=True):
        inputs[source["path"]] += tokens
    sample = documents.pick(documents.at_random(settings.samples, settings.random_seed))
    sizes = [size for row in sample if documents.tokenizer and (size := bytes_and_tokens(documents, row))[1]]
    return summary.of_finished(documents) | {
        "lengths": lengths,
        "inputs": inputs,
        "ratios": [size / tokens for size, tokens in sizes],
        "bytes_a_token": sum(size for size, _ in sizes) / sum(tokens for _, tokens in sizes) if sizes else None,
        "settings": flatten(documents.manifest.get("settings", {})),
        "examples": [
            {
                "origin": printable(documents.origin(row)),
                "length": int(row["length"]),
                "text": printable(documents.decode(documents.ids(row, MOST_SHOWN)))
                + " […]" * int(row["length"] > MOST_SHOWN),
            }
            for row in sample[: settings.count]
        ],
    }


def bytes_and_tokens(documents: Documents, row: Any) -> tuple[int, int]:
    """Of a document's text, without markers and padding."""
    markers, facts = documents.entry.get("markers") or {}, documents.tokenizer_facts or {}
    not_text = {*markers.get("before", []), *markers.get("after", []), facts["eos_id"], facts["pad_id"]}
    ids = [token for token in documents.ids(row, MOST_DECODED) if token not in not_text]
    return len(documents.decode(ids).encode()), len(ids)


def outputs_at(path: str) -> list[str]:
    inner = sorted({str(manifest.parent) for manifest in Path(path).glob(f"*/*{MANIFEST}")})
    return inner if inner and not any(Path(path).glob(f"*{MANIFEST}")) else [path]


def report(settings: Settings, script: Script) -> None:
    try:
        import jinja2

        from lmprep_common.scripts.tools.plots import plots_of
    except ModuleNotFoundError as error:
        raise UserError(f"The report needs {error.name}. In the checkout: pip install -e '.[report]'.") from None
    streams = [s for given in paths_of(settings.input) for path in outputs_at(given) for s in find_streams(path)]
    outputs = [measure(Documents(stream, settings.tokenizer), settings) for stream in streams]
    folders = [str(stream.folder) for stream in streams]
    root = os.path.dirname(folders[0]) if len(set(folders)) == 1 else os.path.commonpath(folders)
    for output, stream, folder in zip(outputs, streams, folders, strict=True):
        output["name"] = printable(os.path.relpath(folder if folders.count(folder) == 1 else stream.path, root))
    keys = sorted({key for output in outputs for key in output["settings"]})
    values = {key: [json.dumps(o["settings"].get(key), ensure_ascii=False) for o in outputs] for key in keys}
    template = files("lmprep_common.scripts.tools").joinpath("report.html").read_text("utf-8")
    page = jinja2.Template(template, autoescape=True).render(
        outputs=outputs,
        plots=plots_of(outputs, LENGTH_EDGES),
        settings={key: row for key, row in values.items() if len(outputs) == 1 or len(set(row)) > 1},
    )
    path = Path(settings.output_file).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page, "utf-8", "backslashreplace")
    log.info("Wrote %s.", path)


def main() -> None:
    run_tool("report_tokens", Settings, report)


if __name__ == "__main__":
    main()
