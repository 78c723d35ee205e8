import random
import time
from pathlib import Path

from lmprep_common.reading.batches import ReadOptions
from lmprep_common.reading.inputs import InputFile
from lmprep_common.running.planning import Plan
from support import TRACING, copy_of, data_of, kill, made_up_texts, run, start, traced, wait_until, write_jsonl

OPTIONS = ReadOptions(max_record_bytes=1 << 28, batch_bytes=1 << 21)


def test_sixteen_ranks_at_once_with_random_kills():
    texts, generator = made_up_texts(1600), random.Random(0)
    write_jsonl("in/large.jsonl", texts[:1200])
    for start_at in range(1200, 1600, 40):
        write_jsonl(f"in/{start_at}.jsonl", texts[start_at : start_at + 40])
    job = copy_of("pre_tokenize_data", ".", TRACING), "input=in", "tokenizer=t5", "batch_bytes=2048"
    run(*job, "output_dir=whole")
    for round in range(2):
        folder, env = Path(f"out{round}"), {"TRACE": f"trace{round}", "PAUSE": 0.01}
        ranks = [(*job, f"output_dir={folder}", "workers=1", "world_size=16", f"rank={rank}") for rank in range(16)]
        running = [start(*rank, env=env) for rank in ranks]
        for rank, moment in zip(generator.sample(range(16), 4), sorted(generator.sample(range(1100), 4)), strict=True):
            wait_until(lambda: len(traced(env["TRACE"])) > moment)  # noqa: B023
            kill(running[rank])
            running[rank] = start(*ranks[rank], env=env)
        running += [start(*ranks[rank], env=env) for rank in generator.sample(range(16), 2)]  # beside the old task
        if round:  # the assembler too, if it is caught in time
            while not (found := list(folder.glob(".*/assembly-16-*"))) and not list(folder.glob("*manifest.json")):
                time.sleep(0.001)
            for rank in (int(path.name.split("-")[2]) for path in found):
                kill(running[rank])
                running[rank] = start(*ranks[rank], env=env)
        for process in running:
            printed = process.communicate(timeout=240)[0]
            assert process.returncode == 0, printed
        assert data_of(folder) == data_of("whole")


def test_a_rank_opens_only_its_own_files_and_one_without_work_succeeds():
    for number in range(6):
        write_jsonl(f"in/{number}.jsonl", [f"text {number}"])
    hook = "import sys\nsys.addaudithook(lambda event, details: event == 'open' and print('opens', details[0]))\n"
    script = copy_of("prepare_megatron", ".", replace={"def main": f"{hook}\n\ndef main"})
    for rank, world_size, expected in [(7, 8, 0), (1, 3, 2)]:
        printed = run(script, "input=in", "output_dir=out", "workers=0", f"rank={rank}", f"world_size={world_size}")
        assert len({line for line in printed.splitlines() if line.endswith(".jsonl")}) == expected


def test_shares_cover_every_segment_once_and_are_even():
    generator = random.Random(0)
    for _ in range(20):
        world_size = generator.randint(1, 40)
        kinds = [("a.jsonl.zst", "jsonl", generator.randrange(1 << 24)) for _ in range(generator.randrange(200))]
        kinds += [generator.choice([("a.jsonl", "jsonl", 1 << 33), ("a.parquet", "parquet", 1 << 32)])]
        plan = Plan([InputFile(name, size, 0, format) for name, format, size in kinds], OPTIONS)
        shares = [[(s.input, n) for s in share for n in s.segments] for share in plan.shares(world_size)]
        numbers = sorted(plan.first_segments[input] + segment for share in shares for input, segment in share)
        assert numbers == list(range(plan.segment_count))
        loads = [sum(kinds[i][2] * 3 if ".zst" in kinds[i][0] else plan.weight(i) for i, _ in s) for s in shares]
        assert max(loads) < 1.1 * min(loads)
