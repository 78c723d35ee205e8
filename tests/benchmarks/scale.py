"""How memory and time grow with the size of a job. Each function yields the rows of a table."""

import shutil

import numpy as np
from measure import measure
from workspace import require, script


def one_liners(count):
    return (b'{"text": "Line %d of a made-up corpus."}\n' % number for number in range(count))


def unrepeated_words(count):
    """Documents of 4 kB, in words of nine random letters."""
    generator = np.random.default_rng(0)
    for _ in range(count):
        letters = generator.integers(ord("a"), ord("z") + 1, 4000, np.uint8)
        letters[::10] = ord(" ")
        yield b'{"text": "%s"}\n' % letters.tobytes()


def memory(space):
    inputs = {
        "the corpus": lambda scale: space.lines * space.options.repeat * scale,
        "one-line documents": lambda scale: one_liners(500_000 * scale),
        "words that never repeat": lambda scale: unrepeated_words(15_000 * scale),
    }
    yield "Input", "MB", "Largest process, MB", "At ten times the input", "Ratio"
    for name, lines in inputs.items():
        small, large = (space.write(f"{scale}.jsonl", lines(scale)) for scale in (1, 10))
        once, tenfold = space.compare(
            1,
            once=script("preprocess_pile", f"input={small}", "normalizer=NFC", "output_dir=once"),
            tenfold=script("preprocess_pile", f"input={large}", "normalizer=NFC", "output_dir=tenfold"),
        )
        sizes = small.stat().st_size / 1e6, once.process_mb, tenfold.process_mb
        yield name, *(f"{size:.0f}" for size in sizes), f"{tenfold.process_mb / once.process_mb:.2f}"


def status(space):
    """The table of a folder of finished jobs. They are copies of ten."""
    space.write("in.jsonl", space.lines[:20])
    sweep = "input=in.jsonl", "min_words=range(10)", "output_dir=made/${min_words}", "-m"
    measure(script("filter_example", *sweep), folder=space.folder)
    for number in range(1000):
        shutil.copytree(space.folder / "made" / str(number % 10), space.folder / "jobs" / str(number))
    (taken,) = space.compare(table=script("inspect_tokens", "input=jobs"))
    require("1,000 finished" in taken.printed, "the count of jobs")
    yield "Finished jobs", "Seconds"
    yield "1,000", f"{taken.seconds:.1f}"


def planning(space):
    """The whole command of one rank, with its share of the files."""
    for number, line in enumerate(one_liners(100_000)):
        space.write(f"{number // 1000}/{number}.jsonl", [line])
    yield "Files", "Ranks", "Rank", "Seconds", "Largest process, MB"
    for rank in (0, 999):
        command = script("prepare_megatron", "input=[0-9]*", "output_dir=out", "world_size=1000", f"rank={rank}")
        taken = measure(command, folder=space.folder)
        require("in 100 files" in taken.printed, "a rank's share and 100 files")
        yield "100,000", "1,000", rank, f"{taken.seconds:.1f}", f"{taken.process_mb:.0f}"


def export(space):
    inputs = {"the corpus": space.lines * space.options.repeat, "20 million documents": one_liners(20_000_000)}
    yield "Input", "Step", "Seconds", "Share of tokenizing", "All processes, MB"
    for name, lines in inputs.items():
        space.write("in.jsonl", lines)
        chosen = "format=megatron", "shuffle=true", "val_fraction=0.01"
        steps = space.compare(
            1 if name.startswith("20") else None,
            tokens=script("prepare_megatron", "input=in.jsonl", "output_dir=tokens"),
            export=script("export_tokens", "input=tokens", *chosen, "output_dir=export"),
            verify=script("inspect_tokens", "input=tokens", "action=verify"),
        )
        tokenizing, *_ = steps
        for step, taken in zip(["prepare_megatron", "export, shuffled and split", "verify"], steps, strict=True):
            yield name, step, f"{taken.seconds:.1f}", f"{taken.seconds / tokenizing.seconds:.2f}", round(taken.total_mb)
