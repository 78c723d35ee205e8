import importlib.util
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import lmprep_common.api as lm
from support import ROOT, megatron_documents, needs, write_jsonl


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
