import gzip
import random
import re
import zlib
from pathlib import Path

import pyarrow.parquet
import pytest

from crashing import Task
from lmprep_common.reading.batches import ReadOptions
from lmprep_common.reading.files import InputFile
from lmprep_common.run.work_plan import WorkPlan
from lmprep_common.tokens.finding import find_token_set
from support import (
    TINY,
    TINY_EOS,
    TINY_FILE,
    TRACING,
    copy_of,
    data_of,
    h5_ids,
    ids_of,
    made_up_texts,
    manifest_of,
    megatron_documents,
    run,
    split_after,
    traced,
    wait_until,
    write_jsonl,
)

OPTIONS = ReadOptions(max_record_bytes=1 << 28, batch_bytes=1 << 21)


@pytest.mark.slow
def test_sixteen_ranks_at_once_with_random_kills():
    texts = made_up_texts(1600)
    generator = random.Random(0)
    write_jsonl("in/large.jsonl", texts[:1200])
    for start_at in range(1200, 1600, 40):
        write_jsonl(f"in/{start_at}.jsonl", texts[start_at : start_at + 40])
    job = (
        copy_of("pre_tokenize_data", ".", TRACING),
        "input=in",
        TINY,
        f"tokenizer.eos_id={TINY_EOS}",
        "batch_bytes=2048",
    )
    run(*job, "output_dir=whole")
    ranks = [(*job, "output_dir=out", "workers=1", "world_size=16", f"rank={rank}") for rank in range(16)]

    def start(rank, name):
        return Task(*ranks[rank], name=f"{name}{rank}", env={"TRACE": "trace", "PAUSE": 0.01})

    running = [start(rank, "first") for rank in range(16)]
    for rank, moment in zip(generator.sample(range(16), 4), sorted(generator.sample(range(1100), 4)), strict=True):
        wait_until(lambda: len(traced("trace")) > moment)  # noqa: B023
        running[rank].kill()
        running[rank] = start(rank, "again")
    running += [start(rank, "beside") for rank in generator.sample(range(16), 2)]
    for task in running:
        task.succeeds()
    assert data_of("out") == data_of("whole")


def test_a_rank_opens_only_its_own_files_and_one_without_work_succeeds():
    for number in range(6):
        write_jsonl(f"in/{number}.jsonl", [f"text {number}"])
    hook = "import os, sys\n"  # one write for each line, as several threads open files
    hook += "sys.addaudithook(lambda event, args: event == 'open' and os.write(1, f'opens {args[0]}\\n'.encode()))\n"
    script = copy_of("prepare_megatron", ".", replace={"def main": f"{hook}\n\ndef main"})
    for rank, world_size, expected in [(7, 8, 0), (1, 3, 2)]:
        printed = run(
            script, "input=in", TINY, "output_dir=out", "workers=0", f"rank={rank}", f"world_size={world_size}"
        )
        assert len({line for line in printed.splitlines() if line.endswith(".jsonl")}) == expected


def test_shares_cover_every_segment_once_and_are_even():
    generator = random.Random(0)
    for _ in range(20):
        world_size = generator.randint(1, 40)
        kinds = [("a.jsonl.zst", "jsonl", generator.randrange(1 << 24)) for _ in range(generator.randrange(200))]
        kinds += [generator.choice([("a.jsonl", "jsonl", 1 << 33), ("a.parquet", "parquet", 1 << 32)])]
        plan = WorkPlan([InputFile(name, size, 0, format) for name, format, size in kinds], OPTIONS)
        shares = [[(s.input, n) for s in share for n in s.segments] for share in plan.shares(world_size)]
        numbers = sorted(plan.first_segments[input] + segment for share in shares for input, segment in share)
        assert numbers == list(range(plan.segment_count))
        loads = [sum(kinds[i][2] * 3 if ".zst" in kinds[i][0] else plan.weight(i) for i, _ in s) for s in shares]
        assert max(loads) < 1.1 * min(loads)


@pytest.mark.slow
def test_opens_grow_with_the_ranks_and_not_with_their_square():
    texts = made_up_texts(600)
    write_jsonl("in.jsonl", texts)
    hook = "import os, sys\n"  # one write for each line, as several threads open files
    hook += "sys.addaudithook(lambda event, args: event == 'open' and os.write(1, f'opens {args[0]}\\n'.encode()))\n"
    script = copy_of("prepare_megatron", ".", replace={"def main": f"{hook}\n\ndef main"})
    job = script, "input=in.jsonl", TINY, "output_dir=out", "batch_bytes=1024", "workers=0", "world_size=24"
    opened = [
        re.findall(r"opens .*\.(ledger|part|notes)$", Task(*job, f"rank={n}").succeeds(), re.M) for n in range(24)
    ]
    assert max(map(len, opened[8:-1])) <= 6 and 24 <= opened[-1].count("ledger") <= 3 * 24
    assert megatron_documents("out/corpus_text_document") == [[*ids_of(text, TINY_FILE), TINY_EOS] for text in texts]


@pytest.mark.parametrize(
    ("script", "options", "is_copied"),
    [
        ("prepare_megatron", [], False),
        ("prepare_megatron", ["json_keys=[text,title]"], False),
        pytest.param("prepare_megatron", ["shards=true", "world_size=4", "-m"], False, marks=pytest.mark.slow),
        pytest.param("preprocess_pile", ["world_size=2", "-m"], False, marks=pytest.mark.slow),
        ("prepare_megatron", ["world_size=2", "-m"], True),
    ],
)
def test_a_file_that_one_rank_holds_is_written_in_place(script, options, is_copied):
    """From inputs that workers read themselves, and one so large that they are fed."""
    texts = made_up_texts(900)
    for name, some in {
        "a.jsonl": texts[:300],
        "b.jsonl.gz": texts[300:700],
        "c.jsonl.gz": texts[700:710],
        "d.jsonl": texts[710:],
        "e.jsonl": [],
    }.items():
        path = write_jsonl(f"in/{name}", [{"text": text, "title": text[:9]} for text in some])
        path.write_bytes(gzip.compress(path.read_bytes()) if name.endswith("gz") else path.read_bytes())
    options = [*options, "hydra.verbose=lmprep_common.run.runner"]  # or a single rank would not say that it copies
    printed = run(script, "input=in", TINY, "output_dir=out", "batch_bytes=1024", "workers=3", "ftfy=false", *options)
    prefixes = [path.with_suffix("") for path in sorted(Path("out").glob("*text*.idx"))]
    found = [ids for prefix in prefixes for ids in megatron_documents(prefix)] or split_after(h5_ids("out"), TINY_EOS)
    assert found == [[*ids_of(text, TINY_FILE), TINY_EOS] for text in texts]
    assert ("copied" in printed) == is_copied
    for output in manifest_of("out")["outputs"]:
        assert output["crc32"] == f"{zlib.crc32(Path('out', output['name']).read_bytes()):08x}"
    if "shards=true" in options:
        assert [prefix.name for prefix in prefixes] == [f"corpus_0000{n}_text_document" for n in range(4)]
        assert re.findall(r"/out/(corpus_\w+_document)\b", printed)[:4] == [prefix.name for prefix in prefixes]
        assert len(find_token_set("out").tokens) == sum(map(len, found))
        run("export_tokens", "input=out", "format=megatron", "output_dir=one")
        assert megatron_documents("one/corpus_text_document") == found


@pytest.mark.parametrize(
    "options",
    [
        ["json_keys=[text,title]", "shards=true"],
        pytest.param([], marks=pytest.mark.slow),
        pytest.param(["shards=true", "split_sentences=true"], marks=pytest.mark.slow),
    ],
)
def test_an_index_and_a_table_that_ranks_write_in_pieces_equal_those_of_one_task(options, request):
    """`Task` lowers the size from which the writing is shared, and `run` does not."""
    if "split_sentences=true" in options:
        request.getfixturevalue("punkt")
    for number, count in enumerate([900, 0, 1, 1400]):
        records = [{"text": f"{text}. And more.", "title": text[9:12]} for text in made_up_texts(count, number, 4)]
        write_jsonl(f"in/{number}.jsonl", [*records[:50], {"text": "", "title": ""}, *records[50:]])
    job = "prepare_megatron", "input=in", TINY, "batch_bytes=4096", "workers=0", *options
    run(*job, "output_dir=one")
    Task(*job, "output_dir=out", "world_size=2", "rank=0").succeeds()
    last = Task(*job, "output_dir=out", "world_size=2", "rank=1")
    last.succeeds()
    assert data_of("out") == data_of("one") and manifest_of("out")["outputs"] == manifest_of("one")["outputs"]
    copied = float(re.search(r"copied ([\d.]+) kB", last.log.read_text())[1]) * 1000
    assert copied > 0.9 * sum(len(data) for name, data in data_of("out").items() if name.endswith((".idx", ".table")))


def test_another_rank_writes_the_parquet_files_that_a_killed_one_left():
    texts = made_up_texts(300)
    write_jsonl("in.jsonl", texts)
    run("prepare_megatron", "input=in.jsonl", TINY, "output_dir=tokens", "workers=0")
    job = "export_tokens", "input=tokens", "format=parquet", "token_per_file=5000", "output_dir=out", "world_size=2"
    assert Task(*job, "rank=0", "workers=0", at=r"rename .*/assemble-\w+-2\.").wait() == -9
    second = Task(*job, "rank=1", "workers=2")
    second.succeeds()
    files = sorted(Path("out").glob("*.parquet"))
    rows = [ids for file in files for ids in pyarrow.parquet.read_table(file)["input_ids"].to_pylist()]
    assert rows == [[*ids_of(text, TINY_FILE), TINY_EOS] for text in texts]
    assert len([event for event in second.events() if re.match(r"sync .*\.staged", event)]) == len(files) - 2 > 0
    for output in manifest_of("out")["outputs"]:
        assert output["crc32"] == f"{zlib.crc32(Path('out', output['name']).read_bytes()):08x}"


def test_a_single_rank_tells_of_its_copying_only_if_asked():
    job = "pre_tokenize_data", TINY, "workers=0"
    assert "copied" not in run(*job, "output_dir=a")
    assert "copied" in run(*job, "output_dir=b", "hydra.verbose=lmprep_common.run.runner")
