"""What the server of forking.py imports and warms, once for all of its forks."""

import gc
import importlib

import hydra
from omegaconf import OmegaConf

for module in (
    "lmprep_common.api",
    "lmprep_common.command.commands",
    "lmprep_common.run.text_job",
    "lmprep_common.export.job",
    "lmprep_common.inspect.actions",
    "gigatoken",
    "h5py",
    "ftfy",
    "jinja2",
    "sentencepiece",
    "tokenizers",
):
    importlib.import_module(module)

# Hydra finds its plugins, and its grammars fill their caches, on first use.
with hydra.initialize(version_base="1.3"):
    _overrides = ["+a=1", '+b="text"', "+c=[x,y]", "+d.e=${a}", "+f=${oc.env:HOME,none}/${a}"]
    OmegaConf.resolve(hydra.compose(overrides=_overrides))
gc.freeze()
