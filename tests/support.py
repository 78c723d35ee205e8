"""Runs the scripts as users do, and reads their files without any of lmprep's code."""

import functools
import itertools
import json
import os
import random
import re
import signal
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
import sentencepiece
import tokenizers
import zstandard
from huggingface_hub import hf_hub_download, try_to_load_from_cache

from forking import Forked

ROOT = Path(__file__).resolve().parent.parent
GOLDEN = ROOT / "tests" / "golden"
DOCS = GOLDEN / "input" / "docs.jsonl"
GPT2 = "openai-community/gpt2"
EOS = 50256
# 300 ids, so it loads at once. For tests that are not about a real tokenizer.
TINY_FILE = ROOT / "tests" / "released" / "0.1" / "input" / "tiny.json"
TINY = f"tokenizer.path={TINY_FILE}"
TINY_EOS = 299
PREPARING_SCRIPTS = ["preprocess_pile", "prepare_megatron", "pre_tokenize_data", "prepare_openwebtext"]
# For `copy_of`: notes each document in the file $TRACE, and then waits for $PAUSE seconds.
TRACING = [
    "import os as system, time",
    "with open(system.environ.get('TRACE', system.devnull), 'a') as trace:",
    "    trace.write(' '.join(text.split()[:2]) + '\\n')",
    "time.sleep(float(system.environ.get('PAUSE', 0)))",
]


def command(script, *arguments):
    path = script if isinstance(script, Path) else ROOT / "scripts" / f"{script}.py"
    return [sys.executable, str(path), *map(str, arguments)]


def run(script, *arguments, fails=False, env=None, cwd=None, fresh=False, **options):
    """All that the script printed. It must succeed or, with `fails`, fail without a traceback.

    It is forked from a warm process, unless `fresh`, an option of `subprocess.run` or a variable that Python reads as
    it starts asks for a new interpreter.
    """
    words, variables = command(script, *arguments), _with(env)
    if fresh or options or any(name.startswith(("PYTHON", "LC_", "LANG")) for name in env or ()):
        done = subprocess.run(
            words, capture_output=True, encoding="utf-8", timeout=240, env=variables, cwd=cwd, **options
        )
        status, printed = done.returncode, done.stdout + done.stderr
    else:
        with tempfile.NamedTemporaryFile() as stdout, tempfile.NamedTemporaryFile() as stderr:
            status = Forked(words[1:], stdout.name, stderr.name, variables, cwd and os.path.abspath(cwd)).wait()
            printed = (stdout.read() + stderr.read()).decode()
    assert status is not None and bool(status) == fails, printed
    assert "Traceback" not in printed, printed
    return printed


def start(script, *arguments, env=None, **options):
    """In a process group of its own, so that a test can kill exactly the job."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
    return subprocess.Popen(command(script, *arguments), start_new_session=True, env=_with(env), **options)


def _with(variables):
    return os.environ | {name: str(value) for name, value in (variables or {}).items()}


def kill(process):
    """SIGKILL to a job from `start`, workers and all."""
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
    process.communicate()


def traced(path):
    return Path(path).read_text().splitlines() if Path(path).exists() else []


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)
    return result


def copy_of(script, folder, body=None, fields="", replace=None, name="mine.py"):
    """A researcher's copy, with `body` at the start of its per-document function and `fields` in its settings."""
    text = (ROOT / "scripts" / f"{script}.py").read_text()
    changes = {"\nimport lmprep_common.api as lm\n": "\nimport os\nimport lmprep_common.api as lm\n"} | (replace or {})
    if body:
        changes['Drop("a reason")."""\n'] = 'Drop("a reason")."""\n' + "".join(f"    {line}\n" for line in body)
    if fields:
        changes['a new key."""\n\n'] = f'a new key."""\n\n    {fields}\n'
    for old, new in changes.items():
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    Path(folder).mkdir(parents=True, exist_ok=True)
    path = Path(folder, name).resolve()
    path.write_text(text)
    return path


def snippets(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def snippet(page, holding):
    (found,) = (code for code in snippets(page, "python") if holding in code)
    return found


def needs(is_there, reason):
    """CI sets LMPREP_REQUIRE_ALL, so that nothing is skipped there unnoticed."""
    if not is_there:
        (pytest.fail if os.environ.get("LMPREP_REQUIRE_ALL") else pytest.skip)(reason)


def hub_file(repository, name="tokenizer.json"):
    cached = try_to_load_from_cache(repository, name)
    return cached if isinstance(cached, str) else hf_hub_download(repository, name)


@functools.cache
def reference(name=GPT2):
    """The plain `tokenizers` object for a Hub id or a file."""
    tokenizer = tokenizers.Tokenizer.from_file(str(name) if os.path.isfile(name) else hub_file(name))
    if tokenizers.__version__.startswith("0."):
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer
    tokenizer.truncation = tokenizer.padding = None
    return tokenizer.compile()


def ids_of(text, name=GPT2):
    return reference(name).encode(text, add_special_tokens=False).ids


def pieces(repository, name):
    return sentencepiece.SentencePieceProcessor(model_file=hub_file(repository, name))


def write_jsonl(path, records):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    records = ({"text": record} if isinstance(record, str) else record for record in records)
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), "utf-8")
    return path


def texts_of(path, key="text"):
    return [json.loads(line)[key] for line in Path(path).read_bytes().splitlines()]


def real_texts(folder, corpus):
    with zstandard.open(folder / f"{corpus}.jsonl.zst") as file:
        return [json.loads(line)["text"] for line in file.read().splitlines()]


def made_up_texts(count, seed=0, most_words=40):
    """Distinct texts that need no cleaning."""
    generator = random.Random(seed)
    words = ["the", "river", "stone", "naïve", "中文", "Привет", "42", "of", "lantern,", "walks.", "über", "a\nb"]
    return [
        f"Text {seed}-{number} " + " ".join(generator.choices(words, k=generator.randint(1, most_words)))
        for number in range(count)
    ]


def manifest_of(folder):
    (path,) = Path(folder).glob("*manifest.json")
    return json.loads(path.read_bytes())


def data_of(folder, may_be_empty=False):
    """Every file's bytes, but for those that record the command. A leftover work folder shows up here too."""
    records_command = ("manifest.json", "preprocessing_args.json")
    files = [path for path in Path(folder).rglob("*") if path.is_file() and not path.name.endswith(records_command)]
    assert files or may_be_empty
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def read_h5(path):
    with h5py.File(path) as file:
        return file["data"][:]


def h5_ids(folder):
    return np.concatenate([read_h5(path) for path in sorted(Path(folder).glob("*.h5"))]).tolist()


def split_after(ids, eos=EOS):
    ends = [position + 1 for position, token in enumerate(ids) if token == eos]
    assert ends[-1] == len(ids)
    return [list(ids[start:end]) for start, end in zip([0, *ends], ends, strict=False)]


def megatron_documents(prefix):
    """By the published mmap layout. Other tests use megatron-core itself, which is slow to import."""
    index = Path(f"{prefix}.idx").read_bytes()
    magic, version, code, count, bound_count = struct.unpack_from("<9sQBQQ", index)
    assert (magic, version, len(index)) == (b"MMIDIDX\0\0", 1, 34 + 12 * count + 8 * bound_count)
    tokens = np.fromfile(f"{prefix}.bin", {4: "<i4", 8: "<u2"}[code])
    lengths = np.frombuffer(index, "<i4", count, 34)
    starts = np.frombuffer(index, "<i8", count, 34 + 4 * count) // tokens.itemsize
    bounds = np.frombuffer(index, "<i8", bound_count, 34 + 12 * count)
    sequences = [tokens[start : start + length].tolist() for start, length in zip(starts, lengths, strict=True)]
    return [[t for sequence in sequences[a:b] for t in sequence] for a, b in itertools.pairwise(bounds)]


def slices_of(folder):
    return [np.load(path) for path in sorted(Path(folder).glob("*.npy"), key=lambda p: (len(p.name), p.name))]


def llmc_ids(pattern):
    """As llm.c's loader reads shards."""
    shards = []
    for path in sorted(Path().glob(pattern)):
        magic, version, count, *zeros = np.fromfile(path, "<i4", 256).tolist()
        shards.append(np.fromfile(path, {(20240520, 1): "<u2", (20240801, 7): "<u4"}[magic, version], offset=1024))
        assert len(shards[-1]) == count and not any(zeros)
    return np.concatenate(shards).tolist()


def documents_in(folder, format, side="train", eos=EOS):
    """Each with its EOS last, whatever the format does."""
    place = Path(folder, side) if Path(folder, side).is_dir() else Path(folder)
    if format == "megatron":
        (index,) = place.glob("*.idx")
        return megatron_documents(index.with_suffix(""))
    if format == "llmc":
        first, *rest = llmc_ids(f"{folder}/corpus_{side}_*.bin")
        return split_after([*rest, first], eos)
    if format == "nanogpt":
        return split_after(np.fromfile(f"{folder}/{side}.bin", np.uint16).tolist(), eos)
    if format == "hdf5":
        return split_after(h5_ids(place), eos)
    return [document for ids in slices_of(place) for document in split_after(ids.tolist(), eos)]
