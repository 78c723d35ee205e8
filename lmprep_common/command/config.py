"""A script's Hydra config, and the way from there to its settings, with the default output folder."""

import dataclasses
import functools
import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lmprep_common import CONF_DIR, OUTPUTS_DIR, UserError
from lmprep_common.command.errors import message_of
from lmprep_common.settings import JobSettings, Role, RunSettings, flatten, rules_of, sample, scrubbed
from lmprep_common.storage.files import nearest_existing

PRESET_GROUPS = ("dataset", "tokenizer")
_NO_DEFAULT = dataclasses.MISSING, dataclasses.MISSING
_SHOWN_IN_NAME = re.compile(r"[\w.+-]{1,40}")


def groups_of(settings: type) -> list[str]:
    keys = {key.name for key in dataclasses.fields(settings)}
    groups = ["dataset"] * issubclass(settings, JobSettings) + [key for key in ("tokenizer", "cluster") if key in keys]
    return groups + ["experiment"] * issubclass(settings, RunSettings)


def register(name: str, settings: type, released: str | None = None, config_dir: str | None = None) -> None:
    """The config `name`: the fields' defaults, then the presets, the site's file and an experiment, each winning."""
    store, own = ConfigStore.instance().store, released_defaults(released, settings)
    tokenizer = next((key for key in dataclasses.fields(settings) if key.name == "tokenizer"), None)
    presets = {"dataset": "sample", "cluster": "local"}
    presets["tokenizer"] = own.pop("tokenizer", tokenizer and tokenizer.metadata.get("preset"))
    groups: list[Any] = [{group: presets.get(group)} for group in groups_of(settings)]
    if issubclass(settings, RunSettings):
        is_job = issubclass(settings, JobSettings)
        groups.insert(-1, {"optional local@_global_": "site"} if is_job else "site_for_running")
        store("site_for_running", {} if is_job else _site_for_running(config_dir), package="_global_")
    shared = ["sweep_checks", "shared/job"] if issubclass(settings, RunSettings) else ["shared/tool"]
    store(name, {"defaults": ["schema", "shared/logging", *shared, "_self_", *groups], **own})
    store("schema", settings)
    store(
        "sweep_checks",
        {"check": {"_target_": "lmprep_common.command.sweep.CheckBeforeLaunch"}},
        package="hydra.callbacks",
    )
    store("tokens", {}, "shared", "_global_")  # for a config of one's own that lists it, as release 0.1's did
    OmegaConf.register_new_resolver("sample", sample, replace=True)
    OmegaConf.register_new_resolver("if", lambda condition, yes, no: yes if condition else no, replace=True)
    OmegaConf.register_new_resolver("logs", _logs_folder, replace=True)


def released_file(name: str | None) -> Path | None:
    return path if name and (path := CONF_DIR / "released" / f"{name}.yaml").is_file() else None


def released_defaults(name: str | None, settings: type) -> dict[str, Any]:
    """For a copy of a released script, but for the keys that it gives a default itself, or no longer has."""
    if not (path := released_file(name)):
        return {}
    keys: Any = OmegaConf.to_container(OmegaConf.load(path))
    defaults = {key.name: (key.default, key.default_factory) for key in dataclasses.fields(settings)}
    given = {key for key in declared_by_script(settings) & defaults.keys() if defaults[key] != _NO_DEFAULT}
    return {key: value for key, value in keys.items() if key in defaults and key not in given}


def declared_by_script(settings: type) -> frozenset[str]:
    own = (base for base in settings.__mro__ if base.__module__ != RunSettings.__module__)
    return frozenset(key for base in own for key in vars(base).get("__annotations__", ()))


def _site_for_running(config_dir: str | None) -> dict[str, Any]:
    """A job over finished tokens takes from the site's file only how to run. It has few of the other keys."""
    paths = [Path(folder, "local", "site.yaml") for folder in (CONF_DIR, config_dir) if folder]
    site: Any = next((OmegaConf.to_container(OmegaConf.load(path)) for path in paths if path.is_file()), {})
    wanted = {"hydra", "cluster", "data_root", "workers"}
    return {key: value for key, value in site.items() if key in wanted}


def _logs_folder() -> str:
    logs = OUTPUTS_DIR / "logs"
    return str(logs if os.access(nearest_existing(logs), os.W_OK) else Path.home() / ".cache" / "lmprep" / "logs")


@contextmanager
def own_hydra() -> Iterator[None]:
    """For composing our configs inside a program that may be a Hydra app itself."""
    before = GlobalHydra.instance().hydra, HydraConfig.instance().cfg
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3"):
            yield
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(message_of(error)) from None
    finally:
        GlobalHydra.instance().hydra, HydraConfig.instance().cfg = before
        _preset_values.cache_clear()


def to_settings(config: DictConfig, hydra_config: Any, script_name: str) -> Any:
    settings_type: Any = OmegaConf.get_type(config)
    values = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    known = {field.name for field in dataclasses.fields(settings_type)}
    if missing := sorted(key for key in OmegaConf.missing_keys(values) - {"output_dir"} if key.split(".")[0] in known):
        raise UserError(f"Give {missing[0]}=... on the command line. --help explains it.")
    if "output_dir" in known and OmegaConf.is_missing(config, "output_dir"):
        config.output_dir = str(OUTPUTS_DIR / script_name / _folder_name(config, hydra_config)).replace("${", r"\${")
    fields = {key: config[key] for key in known}
    return settings_type(**{k: OmegaConf.to_object(v) if OmegaConf.is_config(v) else v for k, v in fields.items()})


def _folder_name(config: DictConfig, hydra_config: Any) -> str:
    """The presets, then each setting that differs from theirs, and a hash where that is not readable in full."""
    choices = hydra_config.runtime.choices
    presets = {group: choices[group] for group in PRESET_GROUPS if choices.get(group)}
    plain = values = _data_values(config)
    given = {override.lstrip("+").partition("=")[0] for override in hydra_config.overrides.task} - set(PRESET_GROUPS)
    may_differ = {key.partition(".")[0] for key in given} - _run_keys(config) or choices.get("experiment")
    if may_differ:  # or there is no need to compose a second time
        chosen = tuple(f"{group}={name}" for group, name in presets.items())
        plain = _preset_values(hydra_config.job.config_name, chosen)
    changed = {key: value for key, value in values.items() if value != plain.get(key)}
    words, is_exact = dict(presets), True
    for key, value in changed.items():
        text = "+".join(map(str, value)) if isinstance(value, list) else value
        text = text if isinstance(text, str) else json.dumps(text)
        if key in ("input", "tokenizer.path", "tokenizer.vocab_file"):
            first = str(value[0] if isinstance(value, list) and value else value)
            words["dataset" if key == "input" else "tokenizer"] = _readable(first)
            is_exact = False
        elif _SHOWN_IN_NAME.fullmatch(text) and len("_".join(words.values())) < 120:
            name = key.removeprefix("sources.").removesuffix(".weight") if key.startswith("sources.") else ""
            words[key] = f"{name or key.rpartition('.')[2]}-{text}"
        else:
            is_exact = False
    digest = hashlib.sha256(json.dumps([presets, changed], sort_keys=True).encode()).hexdigest()[:6]
    return "_".join(word.replace("/", "-") for word in words.values()) + ("" if is_exact else f"_{digest}")


def _readable(path: str) -> str:
    """The last part of a path that says something."""
    stems = [re.sub(r"[^\w-]+", "-", part.split(".")[0]).strip("-") for part in Path(path).parts]
    return next((stem[:30] for stem in reversed(stems) if stem not in ("", "tokenizer", "vocab")), "data")


def _run_keys(config: DictConfig) -> frozenset[str]:
    settings: Any = OmegaConf.get_type(config)
    return frozenset(key.name for key in dataclasses.fields(settings) if rules_of(settings, key.name).role is Role.RUN)


def _data_values(config: DictConfig) -> dict[str, Any]:
    left_out = _run_keys(config)
    wanted = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    values: Any = OmegaConf.to_container(wanted, resolve=True)
    return flatten(scrubbed({key: value for key, value in values.items() if key not in left_out}))


@functools.cache
def _preset_values(config_name: str, presets: tuple[str, ...]) -> dict[str, Any]:
    if GlobalHydra.instance().is_initialized():
        return _data_values(hydra.compose(config_name, list(presets)))
    with hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3"):
        return _data_values(hydra.compose(config_name, list(presets)))
