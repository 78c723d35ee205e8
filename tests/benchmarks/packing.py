"""What packing wastes and costs, beside a shuffled export of the same tokens."""

import json

from scale import one_liners
from workspace import script


def pack(space, documents=20_000_000):
    inputs = {"the corpus": space.lines * space.options.repeat, f"{documents:,} documents": one_liners(documents)}
    orders = {"shuffled": "shuffle=true", "packed": "pack=2049"}
    exports = {f"{kind}-{o}": (f"format={kind}", key) for kind in ("npy", "parquet") for o, key in orders.items()}
    yield "Input", "Export", "Seconds", "Times the shuffled", "Largest process, MB", "Padding", "Cuts", "Concatenated"
    for name, lines in inputs.items():
        space.write("in.jsonl", lines)
        space.compare(1, tokens=script("prepare_megatron", "input=in.jsonl", "output_dir=tokens"))
        commands = {o: script("export_tokens", "input=tokens", *keys, f"output_dir={o}") for o, keys in exports.items()}
        taken = dict(zip(exports, space.compare(None if name == "the corpus" else 1, **commands), strict=True))
        for output, run in taken.items():
            facts = json.loads((space.folder / output / "corpus.manifest.json").read_bytes())["streams"][0]["packing"]
            waste = ("",) * 3
            if facts:
                padding = facts["padding"] / (facts["rows"] * facts["length"])
                waste = f"{padding:.3%}", f"{facts['cuts']:,}", f"{facts['concatenation_cuts']:,}"
            shuffled = taken[output.replace("packed", "shuffled")]
            costs = f"{run.seconds:.1f}", f"{run.seconds / shuffled.seconds:.2f}", f"{run.process_mb:.0f}"
            yield name, " ".join(exports[output]), *costs, *waste
