"""A script's Hydra config: what it is composed of, and the way from there to the script's settings."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lmprep_common import CONF_DIR, OUTPUTS_DIR, UserError
from lmprep_common.command import hidden_urls, overrides
from lmprep_common.command.errors import message_of
from lmprep_common.command.key_types import preset_groups
from lmprep_common.keys import rules_of
from lmprep_common.settings import JobSettings, RunSettings
from lmprep_common.storage.files import nearest_existing

HYDRA_VERSION = "1.3"
# We have our own help and logging. Every file that Hydra need not read and merge shortens the start.
_UNUSED_HYDRA_GROUPS = ("help", "hydra_help", "hydra_logging", "job_logging")
_SITE_KEYS_FOR_RUNNING = ("hydra", "cluster", "data_root", "workers")


def register(name: str, settings_class: type, config_dir: str | None = None) -> None:
    """Stores the config `name`: the fields' defaults, then presets, the site's file and an experiment, each winning."""
    store = ConfigStore.instance()
    store.store("schema", settings_class)
    shared = "shared/job" if issubclass(settings_class, RunSettings) else "shared/tool"
    defaults: list[Any] = ["schema", "shared/logging", shared, "_self_"]
    presets = {"dataset": "sample", "tokenizer": rules_of(settings_class, "tokenizer").preset, "cluster": "local"}
    defaults += [{group: presets[group]} for group in preset_groups(settings_class) if group in presets]
    if issubclass(settings_class, JobSettings):
        defaults += [{"optional local@_global_": "site"}, {"experiment": None}]
    elif issubclass(settings_class, RunSettings):
        store.store("site_for_running", _site_for_running(config_dir), package="_global_")
        defaults += ["site_for_running", {"experiment": None}]
    defaults += [{f"override hydra/{group}": None} for group in _UNUSED_HYDRA_GROUPS]
    store.store(name, {"defaults": defaults})
    register_resolvers()


def register_resolvers() -> None:
    OmegaConf.register_new_resolver("if", lambda condition, yes, no: yes if condition else no, replace=True)
    OmegaConf.register_new_resolver("logs", _logs_folder, replace=True)


def search_also(folder: str) -> None:
    """Adds a folder of the user's own configs, after lmprep's."""
    if not os.path.isdir(folder):
        raise UserError(f"The folder of configs {folder} is not there.")

    class UsersFolder(SearchPathPlugin):
        def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
            search_path.append("command-line", f"file://{os.path.abspath(folder)}")

    Plugins.instance().register(UsersFolder)


@contextmanager
def composing(job_name: str) -> Iterator[None]:
    """Sets Hydra up for our configs, also inside a program that is a Hydra app itself."""
    outer_hydra = GlobalHydra.instance().hydra
    outer_config = HydraConfig.instance().cfg
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_dir(str(CONF_DIR), job_name=job_name, version_base=HYDRA_VERSION):
            yield
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(message_of(error)) from None
    finally:
        GlobalHydra.instance().hydra = outer_hydra
        HydraConfig.instance().cfg = outer_config


def compose(name: str, settings_class: type, given: Sequence[str]) -> DictConfig:
    """Returns the config of one job, with Hydra's own part. It needs `composing`."""
    config = hydra.compose(name, overrides.with_entries(settings_class, given), return_hydra_config=True)
    known = {"hydra", *(field.name for field in dataclasses.fields(settings_class))}
    for key in config:
        if key not in known:  # Hydra accepts any key after a +.
            overrides.required_type(settings_class, str(key))
    HydraConfig.instance().set_config(config)  # Interpolations may name a preset.
    hidden_urls.hide_in_config(config)
    return config


def require_values(config: DictConfig) -> None:
    """Refuses a config that lacks a key which has no default. Only output_dir can be made up."""
    missing = []
    for key in map(str, config.keys() - {"hydra", "output_dir"}):
        if OmegaConf.is_missing(config, key):
            missing.append(key)
        elif OmegaConf.is_config(config[key]):
            missing += OmegaConf.missing_keys(config[key])
    if missing:
        raise UserError(f"Give {min(missing)}=... on the command line. --help explains it.")


def without_hydra(config: DictConfig) -> DictConfig:
    return OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])


def to_settings(config: DictConfig, settings_class: type) -> Any:
    """Returns plain objects, so that no other code meets OmegaConf."""
    values = {}
    for field in dataclasses.fields(settings_class):
        value = config[field.name]
        if OmegaConf.is_config(value):
            value = overrides.with_plain_names(OmegaConf.to_object(value))
        values[field.name] = value
    return settings_class(**values)


def _site_for_running(config_dir: str | None) -> dict[str, Any]:
    """A job over finished tokens takes from the site's file only how to run. It has few of the other keys."""
    for folder in filter(None, [CONF_DIR, config_dir]):
        path = Path(folder, "local", "site.yaml")
        if path.is_file():
            site: Any = OmegaConf.to_container(OmegaConf.load(path))
            return {key: value for key, value in site.items() if key in _SITE_KEYS_FOR_RUNNING}
    return {}


def _logs_folder() -> str:
    logs = OUTPUTS_DIR / "logs"
    if os.access(nearest_existing(logs), os.W_OK):
        return str(logs)
    return str(Path.home() / ".cache" / "lmprep" / "logs")
