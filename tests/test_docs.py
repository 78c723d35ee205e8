import re

import pytest
from omegaconf import OmegaConf

from lmprep_common.running.output import flatten
from support import ROOT

PAGES = {"job": ["jobs", "clusters"], "tokens": ["jobs"], "tool": ["jobs"]}
CONFIGS = sorted([*ROOT.glob("conf/*.yaml"), *(ROOT / "conf" / "shared" / f"{name}.yaml" for name in PAGES)])


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_every_key_is_documented(config):
    pages = PAGES.get(config.stem, ["tools"] if config.stem.endswith("_tokens") else [config.stem, "jobs"])
    text = "".join((ROOT / "docs" / f"{page}.md").read_text() for page in pages)
    keys = flatten(OmegaConf.to_container(OmegaConf.load(config))).keys() - {"defaults", "cluster.name"}
    assert [key for key in keys if not key.startswith("hydra.") and not re.search(f"`{key}[`=]", text)] == []
