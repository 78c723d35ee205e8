import importlib.util
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from chat.talking import PLAIN, SMOL, shown, template

import lmprep_common.api as lm
from lmprep_common.text.loading import load_tokenizer
from support import ROOT, hub_file, megatron_documents, needs, write_jsonl


@pytest.fixture(scope="session")
def trl_templates():
    """Many models' chat templates, each beside a twin with generation tags. trl itself is slow to import."""
    package = importlib.util.find_spec("trl")
    needs(package and importlib.util.find_spec("transformers"), "trl and transformers are not installed")
    return Path(package.origin).parent / "chat_templates"


@pytest.fixture(scope="session")
def prepare():
    """Runs prepare_chat.py in this process. Gives each conversation's ids and mask, read from the files, and counts."""
    spec = importlib.util.spec_from_file_location("prepare_chat", ROOT / "scripts" / "prepare_chat.py")
    script = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)

    def run(records, **keys):
        source = write_jsonl("in.jsonl", records) if isinstance(records, list) else records
        keys = {"input": source, "output_dir": tempfile.mkdtemp(dir="."), "workers": 0} | keys
        keys = {key.replace("__", "."): str(v) if isinstance(v, Path) else v for key, v in keys.items()}
        manifest = lm.run(script.Settings, script.build_job, **keys).manifest
        (path,) = Path(keys["output_dir"]).glob("*.mask")
        ids = megatron_documents(path.with_suffix(""))
        masks = np.split(np.fromfile(path, np.uint8), np.cumsum(list(map(len, ids)))[:-1])
        return ids, [mask.tolist() for mask in masks], manifest.streams[0].counts

    return run


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """SmolLM2's single bytes and special tokens, which load at once. `shown` reads them too."""
    spec = json.loads(Path(hub_file(SMOL)).read_text())
    spec["model"] |= {"merges": [], "vocab": {token: i for token, i in spec["model"]["vocab"].items() if i < 252}}
    folder = tmp_path_factory.mktemp("small")
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>", "chat_template": PLAIN}))
    return folder


@pytest.fixture
def quick(prepare, small):
    return lambda records, **keys: prepare(records, **{"tokenizer__path": small} | keys)


@pytest.fixture(scope="session")
def read(small):
    """Takes one record through the step alone. Gives its text with the trained tokens in «», or why it was left out."""
    tokenizer = load_tokenizer(lm.TokenizerSettings(path=str(small)), "match", "reference")

    def run(record, source=PLAIN, **keys):
        docs = lm.chat(tokenizer, template(source), **keys)(lm.Docs.of([json.dumps(record)]))
        if docs.dropped:
            return ": ".join([docs.dropped[0].reason, *(docs.dropped[0].details or [])])
        return shown(([docs.ids.tolist()], [docs.mask.tolist()]))[0]

    return run
