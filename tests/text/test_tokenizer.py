import base64
import hashlib
import http.server
import json
import os
import random
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import sentencepiece
from gigatoken._load.sentencepiece import sentencepiece_to_tokenizer_json

from lmprep_common import UserError
from lmprep_common.settings import TokenizerSettings
from lmprep_common.text.advice import warn_of_lost_text
from lmprep_common.text.loading import load_tokenizer
from lmprep_common.text.token_matcher import TokenMatcher
from support import DOCS, EOS, GPT2, ROOT, TINY_FILE, hub_file, ids_of, reference, texts_of

T5 = "google-t5/t5-small"
BERT, NEOX, SMOLLM2 = "google-bert/bert-base-uncased", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"


def load(**settings):
    """Without the fast paths, which have tests of their own."""
    return load_tokenizer(TokenizerSettings(**{key: str(value) for key, value in settings.items()}), engine="reference")


def folder_of(files, **configs):
    """`files` has names with the files to copy, and `configs` the JSON files to write."""
    shutil.rmtree("folder", ignore_errors=True)
    Path("folder").mkdir()
    for name, source in files.items():
        shutil.copy(source, Path("folder", name))
    for name, content in configs.items():
        Path("folder", f"{name}.json").write_text(json.dumps(content))
    return "folder"


def pair_of(repository):
    return {name: hub_file(repository, name) for name in ("vocab.json", "merges.txt")}


def test_every_way_to_name_a_tokenizer():
    Path("folder").mkdir()
    for name in ("vocab.json", "merges.txt"):
        Path("folder", name).write_bytes(
            b"\xef\xbb\xbf" + Path(hub_file(GPT2, name)).read_bytes().replace(b"\n", b"\r\n")
        )
    for name, eos, settings in [
        (GPT2, EOS, {"path": GPT2}),
        (GPT2, EOS, {"path": shutil.copy(hub_file(GPT2), "copy.json")}),
        (GPT2, EOS, {"path": "folder"}),
        (GPT2, EOS, {"path": BERT, "vocab_file": "folder/vocab.json", "merge_file": "folder/merges.txt"}),
        (BERT, 102, {"vocab_file": hub_file(BERT, "vocab.txt")}),
        (BERT, 102, {"path": BERT}),
        (NEOX, 0, {"path": NEOX}),
        (SMOLLM2, 0, {"path": SMOLLM2}),
        (f"{SMOLLM2}-Instruct", 0, {"path": f"{SMOLLM2}-Instruct"}),
    ]:
        tokenizer = load(**settings)
        assert (tokenizer.eos_id, tokenizer.max_id) == (eos, max(reference(name).get_vocab().values()))
        assert [tokenizer.encode(text).tolist() for text in texts_of(DOCS)] == [ids_of(t, name) for t in texts_of(DOCS)]


def test_eos_is_checked_and_never_guessed():
    assert load_tokenizer(TokenizerSettings(path=GPT2, eos_id=5, eos_token="the")).eos_id == 5
    assert load(path=GPT2, eos_token="the").eos_id == 1169
    for settings, message in [
        (TokenizerSettings(path=GPT2, eos_id=50257), "ids end at 50256"),
        (TokenizerSettings(path=GPT2, eos_token="</s>"), "not in the vocabulary"),
        (TokenizerSettings(path=shutil.copy(hub_file(SMOLLM2), "bare.json")), "does not say which token is its EOS"),
        (TokenizerSettings(path=hub_file(GPT2, "vocab.json")), "goes in tokenizer.vocab_file"),
        (TokenizerSettings(path="./nowhere/tokenizer.json"), "no tokenizer at"),
    ]:
        with pytest.raises(UserError, match=message):
            load_tokenizer(settings).eos_id  # noqa: B018


def test_a_declared_marker_that_is_not_in_the_vocabulary_is_refused(real_data):
    for files in (pair_of(GPT2), {"tokenizer.model": real_data / "mistral.tokenizer.model"}):
        folder = folder_of(files, tokenizer_config={"eos_token": "<|end|>"})
        with pytest.raises(UserError, match=r"names <\|end\|> as its EOS.*tokenizer.eos_token"):
            load(path=folder).eos_id  # noqa: B018
        assert load(path=folder, eos_token="the").eos_id
    assert load(path="folder/tokenizer.model").eos_id == 2  # the model alone, as the originals read it


def test_merges_that_were_not_learnt_on_gpt2s_splitting_are_refused(real_data):
    model = json.loads((real_data / "dolma2.tokenizer.json").read_bytes())["model"]
    Path("vocab.json").write_text(json.dumps(model["vocab"]))
    Path("merges.txt").write_text("\n".join(m if isinstance(m, str) else " ".join(m) for m in model["merges"]), "utf-8")
    for files, config, sign in [
        (pair_of(SMOLLM2), {}, "keeps digits apart"),
        ({"vocab.json": "vocab.json", "merges.txt": "merges.txt"}, {}, "has the merge"),
        (pair_of(GPT2), {"tokenizer_class": "GPTNeoXTokenizer"}, "GPTNeoX"),
    ]:
        with pytest.raises(UserError, match=f"{sign}.*tokenizer.json"):
            load(path=folder_of(files, tokenizer_config=config))
    with pytest.raises(UserError, match="keeps digits apart"):
        load(vocab_file=hub_file(SMOLLM2, "vocab.json"), merge_file=hub_file(SMOLLM2, "merges.txt"))
    assert load(path=folder_of(pair_of("FacebookAI/roberta-base"))).encode(" 12").tolist() == [316]


def test_other_formats_are_named():
    ranks = b"".join(b"%s %d\n" % (base64.b64encode(bytes([byte])), byte) for byte in range(256))
    for content, message in [
        (ranks, "tiktoken.*model's tokenizer.json"),
        (b'{"config": {"default_num_special_tokens": 3}, "vocab": []}', "not a whole tekken.json"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ]:
        Path("tokenizer.model").write_bytes(content)
        with pytest.raises(UserError, match=message):
            load(path=".")


def test_only_a_tokenizer_that_loses_text_is_warned_of(real_data, caplog):
    code = " def f():\n    return 'e\u0301'\n"
    sample = ["Fine.", code, "", code + "<|endoftext|>"]
    for path in (GPT2, NEOX, real_data / "mistral.tokenizer.model"):
        warn_of_lost_text(load(path=path), sample)
    assert not caplog.messages
    warn_of_lost_text(load(path=f"{T5}/spiece.model"), sample)
    (warning,) = caplog.messages
    assert r"def f():\n    return" in warning


def test_bos_starts_a_document_where_the_tokenizer_puts_only_that(real_data):
    def start_ids(path, add_bos_token=None):
        return load_tokenizer(TokenizerSettings(path=str(path)), "auto", "reference", False, add_bos_token).start_ids

    mistral = real_data / "mistral.tokenizer.model"
    assert start_ids(mistral) == [1]
    assert start_ids(mistral, add_bos_token=False) == []
    assert start_ids(ROOT / "tests/released/0.2/input/with-bos") == reference_with_bos().encode("").ids != []
    for path in (GPT2, BERT, "FacebookAI/roberta-base", f"{T5}/spiece.model"):
        assert start_ids(path) == []
    assert start_ids(GPT2, add_bos_token=True) == [EOS]
    for config, expected in [({}, [1]), ({"add_bos_token": False}, []), ({"add_eos_token": True}, [])]:
        folder = folder_of({"tokenizer.model": mistral}, tokenizer_config=config)
        assert start_ids(folder) == start_ids(f"{folder}/tokenizer.model") == expected
    as_opt = {"add_bos_token": True, "bos_token": "<|endoftext|>"}
    assert start_ids(folder_of(pair_of(GPT2), tokenizer_config=as_opt)) == [EOS]


def reference_with_bos():
    return reference(ROOT / "tests/released/0.2/input/with-bos/tokenizer.json")


def test_plain_text_does_not_end_with_a_chats_end_of_turn():
    instruct = f"{SMOLLM2}-Instruct"
    end_of_text, end_of_turn = map(reference(instruct).token_to_id, ["<|endoftext|>", "<|im_end|>"])
    tokenizer = load(path=instruct)
    assert (tokenizer.eos_id, tokenizer.facts().eos_id) == (end_of_text, end_of_text)
    assert tokenizer.declared_eos_id == end_of_turn
    assert load(path=instruct, eos_token="<|im_end|>").eos_id == end_of_turn
    assert load_tokenizer(TokenizerSettings(path=instruct, declared_eos=True)).eos_id == end_of_turn

    Path("renamed.json").write_text(TINY_FILE.read_text("utf-8").replace("<|endoftext|>", "<|eot_id|>"), "utf-8")
    folder = folder_of({"tokenizer.json": "renamed.json"}, tokenizer_config={"eos_token": "<|eot_id|>"})
    with pytest.raises(UserError, match=r"ends a chat's turn.*tokenizer.declared_eos=true"):
        load(path=folder).eos_id  # noqa: B018


def test_no_kind_of_tokenizer_finds_a_special_token_that_is_to_stay_text(real_data):
    mistral = real_data / "mistral.tokenizer.model"
    Path("llama.json").write_text(sentencepiece_to_tokenizer_json(mistral.read_bytes()), "utf-8")
    for path, token in [(mistral, "</s>"), ("llama.json", "</s>"), (T5, "</s>"), (BERT, "[SEP]")]:
        texts = [f"one {token} two{token}", "one two"]
        literal, matching = (load_tokenizer(TokenizerSettings(path=str(path)), m) for m in ("auto", "match"))
        token_id = matching.token_to_id(token)
        assert matching.encode_batch(texts).ids.tolist().count(token_id) == 2, path
        assert token_id not in literal.encode_batch(texts).ids, path
        assert literal.count_special_tokens(texts).tolist() == [2, 0]


def test_the_longest_token_is_found_among_many_with_one_start():
    generator = random.Random(0)
    for _ in range(50):
        tokens = {"".join(generator.choices("<|é.", k=generator.randint(1, 5))) for _ in range(12)}
        plain = re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))))
        text = "".join(generator.choices("<|é.x", k=60))
        matcher = TokenMatcher(tokens)
        assert matcher.pattern.findall(text) == plain.findall(text)
        assert matcher.count(text) == matcher.count(text.encode()) == len(plain.findall(text))


def test_offsets_count_characters(real_data):
    mistral = real_data / "mistral.tokenizer.model"
    Path("llama.json").write_text(sentencepiece_to_tokenizer_json(mistral.read_bytes()), "utf-8")
    for path, text, expected in [
        (GPT2, "é 中<|endoftext|> x", ["é", " ", "中", "<|endoftext|>", " x"]),
        (NEOX, "a  \n b🙂", ["a", "  ", "\n", " b", "🙂", "🙂"]),
        ("llama.json", "é<s>b ꙮ", ["é", "<s>", "b", " ", "ꙮ", "ꙮ", "ꙮ"]),
        (mistral, "é 中 x", ["é", " ", "中", " x"]),
        (GPT2, "", []),
    ]:
        tokenizer = load(path=path)
        ids, offsets = tokenizer.encode_with_offsets(text)
        assert (ids.tolist(), offsets.shape) == (tokenizer.encode(text).tolist(), (len(ids), 2))
        assert [text[start:end] for start, end in offsets] == expected


@pytest.fixture
def hub():
    """A Hub on loopback with one repository. Its `commits` hold files, and the last is `main`."""
    commits = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            *_, revision, name = self.path.split("/")
            commit = list(commits)[-1] if revision == "main" else revision
            content = commits.get(commit, {}).get(name, b"")
            self.send_response(200 if content else 404)
            if not content:
                self.send_header("X-Error-Code", "EntryNotFound" if commit in commits else "RevisionNotFound")
            if commit in commits:
                self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha1(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *arguments):
            pass

    def describe(revision=None, offline=False, path="our/model"):
        """In a process of its own, since the Hub's client reads its settings once."""
        code = f"""if True:
            from lmprep_common import UserError
            from lmprep_common.settings import TokenizerSettings
            from lmprep_common.text.loading import load_tokenizer
            try:
                facts = load_tokenizer(TokenizerSettings(path={path!r}, revision={revision!r})).facts()
                print(facts.revision, facts.eos_id)
            except UserError as error:
                print(error)
        """
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": os.path.abspath("home")}
        variables |= {"HF_HUB_CACHE": os.path.abspath("cache"), "HF_HUB_OFFLINE": str(int(offline))}
        done = subprocess.run([sys.executable, "-c", code], env=os.environ | variables, capture_output=True, text=True)
        assert not done.returncode, done.stderr
        return done.stdout.strip()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield commits, describe
        server.shutdown()


@pytest.mark.slow
def test_one_commit_serves_a_job_and_then_needs_no_network(hub):
    (commits, describe), first, second = hub, "1" * 40, "2" * 40
    model = Path(hub_file(T5, "spiece.model")).read_bytes()
    the = sentencepiece.SentencePieceProcessor(model_proto=model).piece_to_id("the")
    commits[first] = {"spiece.model": model, "tokenizer_config.json": b'{"eos_token": "the"}'}
    assert describe(path="our/model/spiece.model") == f"{first} 1"
    # Only the model is cached, and the Hub may hold a tokenizer.json with other ids.
    way_out = describe(offline=True).rpartition("Or use the cached spiece.model: tokenizer.path=")[2]
    assert describe(offline=True, path=way_out) == "None 1"
    commits[second] = {"spiece.model": model}
    assert describe() == f"{first} {the}"  # `main` has moved, but the rest comes from the model's commit
    assert describe(second) == f"{second} 1"
    commits.clear()
    assert (describe(first), describe(second)) == (f"{first} {the}", f"{second} 1")
    assert "revision nowhere" in describe("nowhere")
    shutil.rmtree("cache/models--our--model/.no_exist")
    assert describe().endswith(f"tokenizer.path={way_out}")


def test_only_the_hub_has_revisions():
    assert load(path=hub_file(GPT2)).facts().revision is None
    with pytest.raises(UserError, match="is local"):
        load(path=hub_file(GPT2), revision="main")
