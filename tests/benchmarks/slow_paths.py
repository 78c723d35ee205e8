"""The jobs that gigatoken cannot help with, beside release 0.2, under the `tokenizers` that PYTHONPATH gives."""

import tokenizers
from workspace import released, script

T5 = "tokenizer.path=google-t5/t5-small"
XLMR = "tokenizer.path=FacebookAI/xlm-roberta-base"


def sentences(space):
    """Meant for `web`, ten times over."""
    yield from _beside_release(space, {"split_sentences=true": "split_sentences=true"})


def words(space):
    """Meant for `mixed`: T5 and BERT once over under tokenizers 0.23, and T5 and XLM-R twice over under 1.x."""
    cases = {"T5 as tokenizer.json": T5}
    if tokenizers.__version__.startswith("0."):
        cases["BERT"] = "tokenizer=bert"
    else:
        cases["XLM-R as tokenizer.json"] = XLMR
    yield from _beside_release(space, cases)


def _beside_release(space, cases):
    space.write("in.jsonl", space.lines, space.options.repeat)
    megabytes = space.megabytes * space.options.repeat
    yield f"Job, tokenizers {tokenizers.__version__}", "MB/s", "Release 0.2, MB/s", "Speed ratio", "Largest process, MB"
    for label, key in cases.items():
        # Under `match`, both releases treat a spelled special token alike.
        job = "prepare_megatron", "input=in.jsonl", "special_tokens=match", key
        ours, before = space.compare(
            ours=script(*job, "max_unknown_share=1", "output_dir=ours"),
            before=released(space, *job, "output_dir=before"),
        )
        for pattern in ("*.bin", "*.idx"):
            (path,) = (space.folder / "before").glob(pattern)
            space.require_same(path, f"ours/{path.name}")
        rates = f"{megabytes / ours.seconds:.1f}", f"{megabytes / before.seconds:.1f}"
        yield label, *rates, f"{before.seconds / ours.seconds:.2f}", f"{ours.process_mb:.0f}"
