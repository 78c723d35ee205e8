"""What a job is made of, through whole jobs: its helpers, the files that its keys name, and its inputs' contents."""

import copy
import importlib.metadata
import json
import os
import re
import shutil
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from identity import list_scripts

import lmprep_common.api as lm
from lmprep_common import older_rules
from lmprep_common.identity import inputs as identity_inputs
from lmprep_common.identity import same_job
from lmprep_common.identity.loaded_data import data_in
from lmprep_common.older.todays_terms import SHIPPED_SCRIPTS
from lmprep_common.storage import manifest as manifests
from support import ROOT, TINY, TINY_FILE, copy_of, data_of, manifest_of, run, write_jsonl

JOB = ["input=in", "output_dir=out", TINY, "workers=0"]
FINISHED = "already finished"


@pytest.fixture(autouse=True)
def _inputs():
    write_jsonl("in/a.jsonl", ["short", "a longer text"])
    write_jsonl("in/b.jsonl", ["SPAM and eggs"])


def written(folder="out"):
    return manifest_of(folder)["streams"][0]["counts"]["written"]


def edit(path, old, new):
    assert old in Path(path).read_text()
    Path(path).write_text(Path(path).read_text().replace(old, new))


def test_a_helper_counts_by_what_it_does_and_is_stored():
    Path("rules").mkdir()
    Path("rules/limits.py").write_text("import yaml\nLEAST = 6\n")
    Path("helpers.py").write_text(
        "def keep(text):\n    from rules.limits import LEAST\n    return len(text) >= LEAST\n"
    )
    script = copy_of("prepare_megatron", ".", ["import helpers", "if not helpers.keep(text): return lm.Drop('short')"])
    run(script, *JOB)
    stored = manifest_of("out")["script"]
    assert stored["helpers"] == {name: Path(name).read_text() for name in ("helpers.py", "rules/limits.py")}
    assert stored["packages"] == {"PyYAML": importlib.metadata.version("PyYAML")} and written() == 2

    edit("helpers.py", "(text):\n", '( text ):  # why\n    """Says what."""\n\n')
    edit(script, "import helpers", "import helpers  # mine")
    assert FINISHED in run(script, *JOB)
    edit("rules/limits.py", "6", "1")  # The size stays, and perhaps the second, by which Python trusts its cache.
    assert "rules/limits.py changed" in run(script, *JOB, fails=True)
    run(script, *JOB, "overwrite=true")
    assert written() == 3


def test_a_module_that_a_key_chooses_counts_and_one_that_cannot_be_known_is_refused():
    Path("filters").mkdir()
    Path("faraway").mkdir()
    for name in ("filters/upper.py", "faraway/hidden.py"):
        Path(name).write_text("def apply(text):\n    return text.upper()\n")
    body = ["import importlib", "name = os.environ.get('MODULE') or f'filters.{settings.filter}'"]
    body += ["os.sys.path.append(os.environ.get('FOLDER', ''))"]
    body += ["text = importlib.import_module(name).apply(text)"]
    script = copy_of("prepare_megatron", ".", body, "filter: str = 'upper'")
    run(script, *JOB)
    edit("filters/upper.py", "upper", "lower")
    assert "filters/upper.py changed" in run(script, *JOB, fails=True)
    assert "Write `import hidden`" in run(
        script, *JOB, "overwrite=true", env={"MODULE": "hidden", "FOLDER": "faraway"}, fails=True
    )


@pytest.mark.parametrize("value", ["lists/words.txt", "lists", "lists/*.txt"])
def test_a_plain_key_that_names_files_tracks_their_contents_but_not_their_place(value):
    Path("lists").mkdir()
    Path("lists/words.txt").write_text("spam")
    script = copy_of("prepare_megatron", ".", ["os.path.exists(settings.words)"], "words: str = ''")
    run(script, *JOB, f"words={value}")
    shutil.copytree("lists", "moved", copy_function=shutil.copy)
    assert FINISHED in run(script, *JOB, f"words={value.replace('lists', 'moved')}")
    Path("lists/words.txt").write_text("eggs")
    assert "words=lists/words.txt changed" in run(script, *JOB, f"words={value}", fails=True)


def test_the_rest_of_a_value_counts_though_a_part_of_it_names_files():
    write_jsonl("code/a.jsonl", ["named by chance"])
    Path("bad.txt").write_text("spam")
    fields = ["rule: dict = field(default_factory=lambda: {'words': 'bad.txt', 'least': 5})"]
    fields += ["keep: list[str] = field(default_factory=lambda: ['code', 'news'])"]
    imports = {"import dataclass": "import dataclass, field"}
    script = copy_of("prepare_megatron", ".", fields="\n    ".join(fields), replace=imports)
    changes = ["rule.least=20", "keep=[code]"]
    for first in (["rank=0", "world_size=2"], []):
        run(script, *JOB, *first)
        printed = run(script, *JOB, *changes, fails=True)
        assert "rule.least was 5, is 20" in printed and 'keep was ["code", "news"], is ["code"]' in printed


def test_the_names_of_a_tracked_folders_subfolders_count():
    for name in ("lists/allow/words.jsonl", "lists/other/words.jsonl"):
        write_jsonl(name, [name])
    script = copy_of("prepare_megatron", ".", fields="lists: str = lm.tracked_file('lists')")
    run(script, *JOB)
    Path("lists/allow").rename("lists/block")
    assert "lists/block/words.jsonl" in run(script, *JOB, fails=True)


def test_a_file_that_prefix_names_is_tracked():
    Path("header.txt").write_text("a")
    run("prepare_megatron", *JOB, "prefix=header.txt")
    assert list(manifest_of("out")["tracked"]) == ["prefix=header.txt"]


LOADING = """
import re, time, helpers
HERE = os.path.dirname(os.path.abspath(__file__))
FILES = [os.path.join(HERE, "words.txt")]
STARTED = time.time()
WORDS = list(set(open(FILES[0]).read().split()))
PATTERN = re.compile("|".join(WORDS))


def process_document"""


def test_data_that_is_loaded_at_import_counts_but_not_its_order_or_place_or_the_time():
    script = copy_of("prepare_megatron", "code", ["STARTED, FILES, WORDS"], replace={"def process_document": LOADING})
    Path("code/words.txt").write_text("one two three four five")
    Path("code/helpers.py").write_text(
        "class Filter:\n    pass\nchosen = Filter()\nchosen.bad = set(open('bad.txt').read().split())\n"
    )
    Path("bad.txt").write_text("spam")
    run(script, *JOB, "rank=0", "world_size=2")
    Path("bad.txt").write_text("eggs")
    assert "the data in helpers.chosen changed" in run(script, *JOB, fails=True)
    Path("bad.txt").write_text("spam")
    run(script, *JOB)

    moved = shutil.copytree("code", Path("moved").absolute()) / script.name
    Path("moved/words.txt").write_text("five four three two one")
    assert FINISHED in run(moved, *JOB)
    Path("moved/words.txt").write_text("one two three four six")
    assert "the data in WORDS changed, the data in PATTERN changed" in run(moved, *JOB, fails=True)


def test_only_a_declared_files_text_is_stored_and_a_plain_value_or_the_jobs_own_files_are_not_tracked():
    write_jsonl("corpus/big.jsonl", ["named by prefix=corpus"])
    for name in ("token.txt", "words.txt", "notes.log", "in/README.md"):
        Path(name).write_text(f"in {name}")
    fields = ["token: str = 'token.txt'", "words: str = lm.tracked_file('words.txt')", "source: str = 'out'"]
    fields += ["notes: str = lm.plain_value('notes.log')", "beside: str = 'in'"]
    script = copy_of("prepare_megatron", ".", ["print(text, file=open(settings.notes, 'a'))"], "\n    ".join(fields))
    run(script, *JOB)
    manifest = manifest_of("out")
    assert sorted(manifest["tracked"]) == ["beside=in/README.md", "token=token.txt", "words=words.txt"]
    assert manifest["script"]["files"] == {"words=words.txt": "in words.txt"} and "in token.txt" not in str(manifest)
    assert FINISHED in run(script, *JOB)


def test_a_keys_meaning_does_not_follow_from_its_name():
    fields = "own_markers: bool = False\n    val_fraction: float = 0.5\n    sources: str = 'a'"
    script = copy_of("preprocess_pile", ".", fields=fields)
    run(script, *JOB)
    assert "own_markers was false, is true" in run(script, *JOB, "own_markers=true", fails=True)
    assert manifest_of("out")["kind"] == "prepare"
    run("inspect_tokens", "input=out", "action=dropped")


def test_a_helper_that_is_newer_than_a_manifest_without_helpers_is_not_trusted():
    Path("helpers.py").write_text("LEAST = 6\n")
    script = copy_of("prepare_megatron", ".", ["import helpers"])
    run(script, *JOB)
    manifest = manifest_of("out")
    del manifest["kind"], manifest["script"]["helpers"]  # as release 0.2 wrote it
    Path("out/corpus.manifest.json").write_text(json.dumps(manifest))
    assert FINISHED in run(script, *JOB)
    os.utime("helpers.py", (time.time() + 60, time.time() + 60))
    assert "helpers.py may have changed" in run(script, *JOB, fails=True)


NOTEBOOK = """
import re, threading
import lmprep_common.api as lm

class Filter:
    pattern = re.compile("spam")
    def __call__(self, text, fields):
        return lm.Drop("blocked") if self.pattern.search(text) else text

def build_job(settings):
    tokenizer = lm.tokenizer(settings)
    steps = [lm.each(Filter()), lm.encode(tokenizer, after=[tokenizer.eos_id])]
    return lm.job(lm.read(settings), steps, lm.Megatron("corpus"))
"""


def run_cell(text, scope=None, **keys):
    scope = scope or {"__name__": "__main__"}
    exec(text, scope)
    keys = {"input": "in", "output_dir": "out", "workers": 0, "tokenizer": {"path": TINY_FILE}} | keys
    tokens = lm.run(lm.TokenSettings, scope["build_job"], **keys)
    return None if tokens is None else len(tokens)


@pytest.mark.parametrize("change", [('"spam"', '"spam", re.I'), (".search(text)", ".search(text.lower())")])
def test_in_a_notebook_a_changed_method_or_flag_is_noticed(change):
    assert run_cell(NOTEBOOK) == run_cell("# A comment.\n" + NOTEBOOK) == 3
    with pytest.raises(lm.UserError, match="the code, or a value that it uses, changed"):
        run_cell(NOTEBOOK.replace(*change))
    assert run_cell(NOTEBOOK.replace(*change), overwrite=True) == 2


def test_in_a_notebook_what_cannot_be_described_is_never_reused():
    cell = NOTEBOOK.replace("    pattern =", "    lock = threading.Lock()\n    pattern =")
    assert run_cell(cell) == 3
    with pytest.raises(lm.UserError, match="a value of the type lock"):
        run_cell(cell)
    assert run_cell(cell.replace("spam", "SPAM"), overwrite=True) == 2


def test_a_module_that_was_edited_or_patched_after_its_import_counts_as_it_is_in_memory(monkeypatch):
    Path("pipeline.py").write_text(NOTEBOOK)
    monkeypatch.syspath_prepend(os.getcwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    pipeline = importlib.import_module("pipeline")
    try:
        assert run_cell("", vars(pipeline)) == 3
        with pytest.raises(lm.UserError, match="the code, or a value that it uses, changed"):
            run_cell("Filter.pattern = re.compile('SPAM')", vars(pipeline))
        importlib.reload(pipeline)
        edit("pipeline.py", ".search(text)", ".search(text.lower())")
        assert run_cell("", vars(pipeline), overwrite=True) == 3  # The old code runs, and must not pass for the new.
        importlib.reload(pipeline)
        assert run_cell("", vars(pipeline), overwrite=True) == 2
    finally:
        del sys.modules["pipeline"]


def test_a_helper_that_a_function_imports_counts_as_the_job_finds_it(monkeypatch):
    Path("late.py").write_text("WORD = 'eggs'\n")
    monkeypatch.syspath_prepend(os.getcwd())
    cell = re.sub("return lm.Drop.*", "import late; return lm.Drop('no') if late.WORD in text else text", NOTEBOOK)
    assert run_cell(cell) == run_cell(cell) == 2
    importlib.import_module("late")
    try:
        edit("late.py", "eggs", "ham")
        assert run_cell(cell, overwrite=True) == 2  # The old code runs, and must not pass for the new.
    finally:
        del sys.modules["late"]
    with pytest.raises(lm.UserError, match="a different job"):
        run_cell(cell)


def test_a_key_for_markers_counts_by_its_value_where_the_script_makes_the_ids():
    cell = NOTEBOOK.replace("eos_id])]", "eos_id]), lambda docs: docs]")
    assert run_cell(cell, rank=0, world_size=2) is None
    with pytest.raises(lm.UserError, match="add_bos_token was null, is false"):
        run_cell(cell, add_bos_token=False)


def test_an_input_is_the_same_wherever_it_is_and_is_read_again_only_once(monkeypatch):
    reads = []
    checksum_of = identity_inputs.checksum_of
    monkeypatch.setattr(
        identity_inputs, "checksum_of", lambda *given: reads.append(given[0].name) or checksum_of(*given)
    )

    def files_read(**keys):
        reads.clear()
        identity_inputs._read_checksum.cache_clear()  # as in a new process
        assert run_cell(NOTEBOOK, **keys) == 3
        return sorted(reads)

    assert files_read() == files_read() == []
    before = data_of("out")
    os.utime("in/a.jsonl", (5, 5))
    assert (files_read(), files_read()) == (["a.jsonl"], [])
    shutil.copytree("in", "moved")
    Path("moved/b.jsonl").rename("moved/renamed.jsonl")
    assert (files_read(input="moved"), files_read(input="moved")) == (["a.jsonl", "renamed.jsonl"], [])
    assert data_of("out") == before


def test_other_contents_of_the_same_size_are_refused_even_with_the_same_time_in_another_place():
    run_cell(NOTEBOOK)
    shutil.copytree("in", "other")
    edit("other/b.jsonl", "eggs", "legs")
    shutil.copystat("in/b.jsonl", "other/b.jsonl")
    with pytest.raises(lm.UserError, match=r"b\.jsonl has other contents"):
        run_cell(NOTEBOOK, input="other")


def test_touched_inputs_extend_and_a_mixs_sources_may_move():
    run("prepare_megatron", *JOB)
    os.utime("in/a.jsonl", (5, 5))
    write_jsonl("in/c.jsonl", ["new"])
    assert "in 1 file " in run("prepare_megatron", *JOB, "extend=true") and written() == 4

    run("prepare_megatron", *JOB, "input=in/c.jsonl", "output_dir=second")
    mix = "mix_tokens", "sources.a.input=out", "sources.a.weight=1", "sources.b.weight=1", "output_dir=mix", "workers=0"
    run(*mix, "sources.b.input=second")
    shutil.copytree("second", "far/away", copy_function=shutil.copy)
    shutil.rmtree("second")
    assert FINISHED in run(*mix, "sources.b.input=far/away")
    edit("in/c.jsonl", "new", "now")
    run("prepare_megatron", *JOB, "input=in/c.jsonl", "output_dir=far/away", "overwrite=true")
    assert "a different job" in run(*mix, "sources.b.input=far/away", fails=True)


@pytest.mark.parametrize(("script", "as_read"), [("prepare_megatron", "lines"), ("preprocess_pile", "whole")])
def test_an_output_whose_input_is_now_read_otherwise_is_kept_by_the_key_that_the_refusal_names(script, as_read):
    run("prepare_openwebtext", "output_dir=text", "workers=0")
    job = script, "input=text", TINY, "output_dir=out", "workers=0"
    run(*job, f"input_format={as_read}")
    (path,) = Path("out").glob("*manifest.json")
    edit(path, f'"input_format": "{as_read}"', '"input_format": "auto"')  # which is how release 0.2 read it
    edit(path, '"rules": 3', '"rules": 2')
    assert f"input_format={as_read} keeps it" in run(*job, fails=True)
    assert FINISHED in run(*job, f"input_format={as_read}")


def test_the_program_that_was_started_is_the_script_whichever_file_calls_main():
    copy_of("prepare_megatron", ".")
    wrapper = Path("wrapper.py").absolute()
    wrapper.write_text("import mine\nmine.process_document = lambda text, *_: text.upper()\nmine.main()\n")
    run(wrapper, *JOB)
    edit(wrapper, "upper", "lower")
    assert "the script text changed" in run(wrapper, *JOB, fails=True)


@pytest.fixture
def module(monkeypatch):
    """A script, imported. It ends each text with a constant."""
    constant = {"def process_document": "END = '.'\nSPACES = os.sep * 0\n\n\ndef process_document"}
    copy_of("prepare_megatron", ".", ["text += END + SPACES"], replace=constant)
    monkeypatch.syspath_prepend(os.getcwd())
    yield importlib.import_module("mine")
    del sys.modules["mine"]


def run_module(module, **keys):
    keys = {"input": "in", "output_dir": "out", "workers": 0, "tokenizer": {"path": TINY_FILE}} | keys
    return lm.run(module.Settings, module.build_job, **keys)


@pytest.mark.parametrize(
    ("name", "value"), [("END", "!"), ("SPACES", " "), ("process_document", lambda text, *_: text)]
)
def test_a_patched_script_does_not_get_the_command_lines_output(module, name, value):
    run(Path(module.__file__), *JOB)
    assert run_module(module).text(0) == "short."
    setattr(module, name, value)
    with pytest.raises(lm.UserError, match="a different job"):
        run_module(module)


def test_work_that_other_values_began_is_never_resumed(module):
    module.END = "".join([".", "."])
    assert run_module(module, rank=0, world_size=2) is None
    module.END = "!"
    tokens = run_module(module, overwrite=True)
    assert [tokens.text(number)[-1] for number in range(3)] == ["!"] * 3


def test_the_fingerprint_and_the_list_of_changes_notice_the_same():
    run_cell(NOTEBOOK)
    job = manifests.load(Path("out/corpus.manifest.json"))
    job.script.text = "x = 0"
    job.script.is_file = True
    job.variant = "a"
    settings = lm.TokenSettings(output_dir="out")
    edits = [
        "job.script.text = 'x = 1'",
        "job.script.helpers = {'a.py': 'x = 1'}",
        "job.script.compiled = {'a.so': 'b'}",
        "job.script.values = 'b'",
        "job.tokenizer.sha256 = 'b'",
        "job.markers.before = [1]",
        "job.variant = 'b'",
        "job.derived = {'a thing': 'b'}",
        "job.tracked = {'words=a': 'b'}",
        "job.settings['ngram'] = 5",
        "job.settings['tokenizer']['eos_id'] = 5",
    ]
    harmless = ["job.working_directory = 'b'", "job.settings['input'] = 'b'", "job.script.text += ' # b'"]
    for statement in edits + harmless:
        other = copy.deepcopy(job)
        exec(statement, {"job": other})
        noticed = same_job.fingerprint(other) != same_job.fingerprint(job), bool(same_job.changes(job, other, settings))
        assert noticed == (statement in edits,) * 2, statement


def test_a_later_release_takes_over_an_unedited_scripts_output_and_nothing_else(monkeypatch):
    run("prepare_megatron", *JOB)
    job = manifests.load(Path("out/corpus.manifest.json"))
    monkeypatch.setattr(manifests, "RULES", job.rules + 1)
    released = (ROOT / "tests/released/0.2/scripts/prepare_megatron.py").read_text()
    for text, is_taken in [(released, True), (released + "EDITED = 1", False)]:
        old = copy.deepcopy(job)
        old.script.text = text
        old.script.data = {"WORDS": "a"}
        script = older_rules.in_todays_terms(old, SimpleNamespace(job=job)).script
        assert (script.text == job.script.text, script.data) == (is_taken, {"WORDS": "a"})


def test_the_order_of_loaded_data_counts_unless_it_may_be_a_sets():
    def is_noticed(one, other):
        return data_in({"X": one}) != data_in({"X": other})

    assert is_noticed({"weights": [0.9, 0.1]}, {"weights": [0.1, 0.9]})
    assert is_noticed([("cat", "dog")], [("dog", "cat")]) and is_noticed([["cat", "dog"]], [["dog", "cat"]])
    assert is_noticed(re.compile("[1-2]{1,3}"), re.compile("[1-3]{1,2}"))
    assert not is_noticed(re.compile(r"\b(?:a|b)\b"), re.compile(r"\b(?:b|a)\b"))
    assert not is_noticed(["a", "b"], ["b", "a"]) and not is_noticed(sys.argv[1:], [])


def test_the_shipped_scripts_are_listed():
    assert SHIPPED_SCRIPTS.read_text() == list_scripts.listing(), "run `python tests/identity/list_scripts.py`"


def test_only_an_unedited_script_succeeds_its_predecessor():
    job = "output_dir=out", "workers=0"
    run("prepare_openwebtext", *job)
    manifest = manifest_of("out")
    manifest["script"] |= {"text": (ROOT / "tests/released/0.2/scripts/prepare_openwebtext.py").read_text()}
    manifest["rules"] = 2
    Path("out/manifest.json").write_text(json.dumps(manifest))
    assert FINISHED in run("prepare_openwebtext", *job)
    edited = copy_of("prepare_openwebtext", ".", replace={"text.encode()": "text.upper().encode()"})
    assert "the script text changed" in run(edited, *job, fails=True)
