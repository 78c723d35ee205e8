"""The name of a job's default folder: its presets, then each setting that differs from theirs.

Users' commands find their finished outputs by these names, so a change here orphans those outputs.
"""

import dataclasses
import hashlib
import itertools
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import hydra
from omegaconf import DictConfig, OmegaConf

from lmprep_common.command.config import without_hydra
from lmprep_common.command.key_types import KeyType, key_type
from lmprep_common.command.overrides import with_plain_names
from lmprep_common.keys import Role, Rules, flatten, rules_of, scrubbed

_NAMED_GROUPS = ("dataset", "tokenizer")
_SHOWN_VALUE = re.compile(r"[\w.+-]{1,40}")
_MOST_NAME_LENGTH = 120  # Later settings count only through the hash.
_MOST_STEM_LENGTH = 30


class FolderNames:
    """Names the folders of one script's jobs. It needs `config.composing`."""

    def __init__(self, settings_class: type) -> None:
        self._settings_class = settings_class
        self._preset_values: dict[tuple[str, ...], dict[str, Any]] = {}

    def names(self, config: DictConfig, implied: Collection[str] = (), swept: Collection[str] = ()) -> list[str]:
        """Returns the folder's name, and then the other names under which the same job may have been made.

        `implied` are the keys that only stand for an original's defaults, and `swept` tell a sweep's points apart.
        """
        choices = config.hydra.runtime.choices
        presets = {group: choices[group] for group in _NAMED_GROUPS if choices.get(group)}
        changed = self._changed_values(config, presets)
        optional = [key for key in changed if self._type(key).rules.keeps_older_output and key not in swept]
        always_left_out = [key for key in optional if key in implied]
        names = []
        for count in range(len(optional) + 1):
            for left_out in itertools.combinations(optional, count):
                shown = {key: value for key, value in changed.items() if key not in (*left_out, *always_left_out)}
                names.append(self._name(presets, shown, trims_numbers=True))
                names.append(self._name(presets, shown, trims_numbers=False))
        return list(dict.fromkeys(names))

    def with_whole_numbers(self, config: DictConfig) -> str:
        """Returns the user's output_dir, in which a weight of 30 gives "30" as in a default name, and not "30.0"."""

        def filled_in(reference: re.Match[str]) -> str:
            if self._type(reference[1]).entry_of:
                value = OmegaConf.select(config, reference[1])
                if isinstance(value, float):
                    return _as_text(value, trims_number=True)
            return reference[0]

        unresolved: Any = OmegaConf.to_container(config)
        return re.sub(r"(?<!\\)\$\{([\w.-]+)\}", filled_in, unresolved["output_dir"])

    def _type(self, key: str) -> KeyType:
        return key_type(self._settings_class, key) or KeyType(Any, Rules())

    def _changed_values(self, config: DictConfig, presets: dict[str, str]) -> dict[str, Any]:
        given = {override.lstrip("+").partition("=")[0] for override in config.hydra.overrides.task}
        data_keys = [key for key in given - {*_NAMED_GROUPS, "cluster"} if self._is_data_key(key.partition(".")[0])]
        if not data_keys and not config.hydra.runtime.choices.get("experiment"):
            return {}  # This spares a second composition.
        chosen = tuple(f"{group}={name}" for group, name in presets.items())
        if chosen not in self._preset_values:
            plain_config = hydra.compose(config.hydra.job.config_name, list(chosen))
            self._preset_values[chosen] = self._data_values(plain_config)
        plain = self._preset_values[chosen]
        return {key: value for key, value in self._data_values(config).items() if value != plain.get(key)}

    def _is_data_key(self, key: str) -> bool:
        return rules_of(self._settings_class, key).role is not Role.RUN

    def _data_values(self, config: DictConfig) -> dict[str, Any]:
        values: Any = OmegaConf.to_container(without_hydra(config), resolve=True)
        ordered = {key: values[key] for key in self._key_order() if self._is_data_key(key)}
        return flatten(scrubbed(with_plain_names(ordered)))

    def _key_order(self) -> list[str]:
        """Returns the keys in the order of the fields, but for those that stand where the script declares them."""
        keys = [field.name for field in dataclasses.fields(self._settings_class)]
        declared = list(self._settings_class.__annotations__)
        inherited = {
            key for base in self._settings_class.__bases__ for key in getattr(base, "__dataclass_fields__", ())
        }
        placed = [key for key in declared if key in keys and key not in inherited]
        for key in declared:
            if rules_of(self._settings_class, key).is_placed_by_script and key not in placed:
                placed.append(key)
        return [key for key in keys if key not in placed] + sorted(placed, key=declared.index)

    def _name(self, presets: dict[str, str], changed: dict[str, Any], trims_numbers: bool) -> str:
        """A hash ends the name if that does not show every changed setting in full."""
        words = dict(presets)
        is_exact = True
        for key, value in changed.items():
            kind = self._type(key)
            text = _as_text(value, trims_numbers and kind.entry_of is not None)
            is_readable = _SHOWN_VALUE.fullmatch(text) and (not kind.is_item or _SHOWN_VALUE.fullmatch(key))
            if kind.rules.replaces_preset:
                first = value[0] if isinstance(value, list) and value else value
                words[kind.rules.replaces_preset] = _readable_stem(str(first))
                is_exact = False
            elif is_readable and len("_".join(words.values())) < _MOST_NAME_LENGTH:
                words[key] = f"{_short_key(key, kind)}-{text}"
            else:
                is_exact = False
        name = "_".join(word.replace("/", "-") for word in words.values())
        if is_exact:
            return name
        digest = hashlib.sha256(json.dumps([presets, changed], sort_keys=True).encode()).hexdigest()
        return f"{name}_{digest[:6]}"


def _as_text(value: Any, trims_number: bool) -> str:
    if isinstance(value, list):
        return "+".join(map(str, value))
    if isinstance(value, str):
        return value
    if trims_number and isinstance(value, float) and value.is_integer():
        return str(int(value))
    return json.dumps(value)


def _short_key(key: str, kind: KeyType) -> str:
    if kind.is_item:  # where_min.score and where_max.score must differ.
        return key
    if not kind.entry_of:
        return key.rpartition(".")[2]
    in_entry = key.removeprefix(f"{kind.entry_of}.")
    return in_entry.partition(".")[0] if kind.rules.names_entry else in_entry


def _readable_stem(path: str) -> str:
    """Returns the last part of a path that says something."""
    for part in reversed(Path(path).parts):
        stem = re.sub(r"[^\w-]+", "-", part.split(".")[0]).strip("-")
        if stem not in ("", "tokenizer", "vocab"):
            return stem[:_MOST_STEM_LENGTH]
    return "data"
