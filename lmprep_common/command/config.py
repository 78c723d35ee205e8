"""From Hydra's composed config to a script's settings, with the default output folder."""

import dataclasses
import functools
import hashlib
import json
import re
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig, OmegaConf

from lmprep_common import CONF_DIR, OUTPUTS_DIR, SAMPLE_DIR, UserError
from lmprep_common.running.output import flatten
from lmprep_common.settings import RUN_KEYS

PRESET_GROUPS = ("dataset", "tokenizer")
_SHOWN_IN_NAME = re.compile(r"[\w.+-]{1,40}")


def register(settings: type) -> None:
    ConfigStore.instance().store(name="schema", node=settings)
    OmegaConf.register_new_resolver("sample", lambda name: str(SAMPLE_DIR / name), replace=True)
    OmegaConf.register_new_resolver("if", lambda condition, yes, no: yes if condition else no, replace=True)


def to_settings(config: DictConfig, hydra_config: Any, script_name: str) -> Any:
    settings_type: Any = OmegaConf.get_type(config)
    values = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    known = {field.name for field in dataclasses.fields(settings_type)}
    if missing := sorted(key for key in OmegaConf.missing_keys(values) if key != "output_dir" and key in known):
        raise UserError(f"Give {missing[0]}=... on the command line. --help explains it.")
    if "output_dir" in known and OmegaConf.is_missing(config, "output_dir"):
        config.output_dir = str(OUTPUTS_DIR / script_name / _folder_name(values, hydra_config)).replace("${", r"\${")
    fields = {key: config[key] for key in known}
    return settings_type(**{k: OmegaConf.to_object(v) if OmegaConf.is_config(v) else v for k, v in fields.items()})


def _folder_name(config: DictConfig, hydra_config: Any) -> str:
    """The presets, then each setting that differs from theirs, and a hash where that is not readable in full."""
    choices = hydra_config.runtime.choices
    presets = {group: choices[group] for group in PRESET_GROUPS if choices.get(group)}
    plain = _preset_values(hydra_config.job.config_name, tuple(f"{group}={name}" for group, name in presets.items()))
    changed = {key: value for key, value in _data_values(config).items() if value != plain.get(key)}
    words, is_exact = dict(presets), True
    for key, value in changed.items():
        text = (
            "+".join(map(str, value))
            if isinstance(value, list)
            else json.dumps(value)
            if not isinstance(value, str)
            else value
        )
        if key in ("input", "tokenizer.path", "tokenizer.vocab_file"):
            first = str(value[0] if isinstance(value, list) and value else value)
            words["dataset" if key == "input" else "tokenizer"] = _readable(first)
            is_exact = False
        elif _SHOWN_IN_NAME.fullmatch(text) and len("_".join(words.values())) < 120:
            words[key] = f"{key.rpartition('.')[2]}-{text}"
        else:
            is_exact = False
    digest = (
        ""
        if is_exact
        else "_" + hashlib.sha256(json.dumps([presets, changed], sort_keys=True).encode()).hexdigest()[:6]
    )
    return "_".join(word.replace("/", "-") for word in words.values()) + digest


def _readable(path: str) -> str:
    """The last part of a path that says something."""
    stems = [re.sub(r"[^\w-]+", "-", part.split(".")[0]).strip("-") for part in Path(path).parts]
    return next((stem[:30] for stem in reversed(stems) if stem not in ("", "tokenizer", "vocab")), "data")


def _data_values(config: DictConfig) -> dict[str, Any]:
    wanted = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    values: Any = OmegaConf.to_container(wanted, resolve=True)
    return flatten({key: value for key, value in values.items() if key not in RUN_KEYS})


@functools.cache
def _preset_values(config_name: str, presets: tuple[str, ...]) -> dict[str, Any]:
    if GlobalHydra.instance().is_initialized():
        return _data_values(hydra.compose(config_name, list(presets)))
    with hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3"):
        return _data_values(hydra.compose(config_name, list(presets)))
