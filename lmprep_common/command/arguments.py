"""Sorts the words of a command line into keys, the flags of an original script, and Hydra's flags."""

import argparse
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hydra._internal.utils import get_args_parser

from lmprep_common import UserError
from lmprep_common.command import hidden_urls, overrides
from lmprep_common.command.key_types import key_names, key_type, preset_groups
from lmprep_common.command.original_flags import OriginalFlags
from lmprep_common.urls import word_without_secrets


class Assignment(NamedTuple):
    """One key with its value, or with the values of a sweep."""

    key: str
    word: str  # As a user would type it, without secrets.
    override: str  # In Hydra's grammar.


@dataclass(kw_only=True)
class Arguments:
    """A command line, sorted."""

    typed: list[Assignment]
    from_flags: list[Assignment]  # What the original's flags stand for.
    implied_keys: set[str]  # Those of `from_flags` that no flag names: the original's own defaults.
    original_words: list[str]  # The original's flags with their values, without secrets.
    hydra_words: list[str]  # Hydra's flags with their values.
    hydra: argparse.Namespace  # The same, parsed.


def parse(argv: Sequence[str], settings_class: type, flags: OriginalFlags) -> Arguments:
    pairs: list[tuple[str, str]] = []
    flag_values: dict[str, Any] = {}
    original_words: list[str] = []
    hydra_words: list[str] = []
    rest = list(argv)
    while rest:
        word = rest.pop(0)
        name, equals, value = word.partition("=")
        if name in flags.table:
            following = _read_flag(word, flags.table[name], rest, settings_class, flag_values)
            original_words += map(word_without_secrets, [word, *following])
        elif word.startswith("-"):
            hydra_words.append(word)
            if not equals and _starts_with_value(rest, settings_class):
                hydra_words.append(rest.pop(0))
        elif equals:
            pairs.append((name, value))
        else:
            raise _not_a_pair(word)

    hydra = _parse_hydra_flags(hydra_words, settings_class, flags)
    is_sweep = hydra.multirun or ("cluster", "slurm") in pairs
    typed = []
    for key, value in pairs:
        override = overrides.from_typed(settings_class, key, value, is_sweep)
        typed.append(Assignment(key.lstrip("+"), word_without_secrets(f"{key}={value}"), override))
    from_flags = _flag_assignments(flag_values, settings_class, flags, {each.key for each in typed})
    return Arguments(
        typed=typed,
        from_flags=from_flags,
        implied_keys={each.key for each in from_flags} - flag_values.keys(),
        original_words=original_words,
        hydra_words=hydra_words,
        hydra=hydra,
    )


def _not_a_pair(word: str) -> UserError:
    word = word_without_secrets(word)
    return UserError(f"{word} is not key=value. To read a path, write input={word}; for several, input=[a,b].")


def _starts_with_value(words: list[str], settings_class: type) -> bool:
    """Tells whether the next word can be a flag's value, being neither a flag nor one of our keys."""
    if not words or re.match(r"--?[a-zA-Z]", words[0]):
        return False
    key, equals, _ = words[0].partition("=")
    is_key = key.startswith(("+", "hydra.", "hydra/")) or key in preset_groups(settings_class)
    return not (equals and (is_key or key_type(settings_class, key)))


def _read_flag(word: str, meaning: str, rest: list[str], settings_class: type, values: dict[str, Any]) -> list[str]:
    """Puts the value of one of the original's flags into `values`. Returns the words that it took from `rest`."""
    name, equals, attached = word.partition("=")
    key, is_switch, setting = meaning.partition("=")
    if is_switch:
        if equals:
            raise UserError(f"{name} takes no value.")
        values[key] = setting
        return []
    takes_several = key.endswith("*")
    following: list[str] = []
    while _starts_with_value(rest, settings_class) and (takes_several or not (equals or following)):
        following.append(rest.pop(0))
    given = [attached, *following] if equals else following
    if not given:
        raise UserError(f"{name} needs a value.")
    values[key.removesuffix("*")] = given if takes_several else given[0]
    return following


def _flag_assignments(
    given: dict[str, Any], settings_class: type, flags: OriginalFlags, typed_keys: set[str]
) -> list[Assignment]:
    if not given:
        return []
    for flag in flags.required:
        key = flags.table[flag].removesuffix("*")
        if key not in given and key not in typed_keys:
            raise UserError(f"With the original's flags, {flag} is required.")
    values = {**flags.defaults, **given}
    flags.adjust(values)
    assignments = []
    for key, value in values.items():
        is_unused_default = key not in given and not key_type(settings_class, key)  # A copy may have dropped the key.
        if key not in typed_keys and not is_unused_default:
            override = overrides.from_flag(settings_class, key, value)
            assignments.append(Assignment(key, hidden_urls.with_public_urls(override), override))
    return assignments


def _parse_hydra_flags(words: list[str], settings_class: type, flags: OriginalFlags) -> argparse.Namespace:
    if sys.version_info >= (3, 14):  # Its argparse rejects one of Hydra 1.3's help strings.
        argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[method-assign]
    parser = get_args_parser()
    known = re.findall(r"(?<![\w-])--?[a-z][\w-]*", parser.format_usage()) if words else []
    parser.allow_abbrev = False
    parser.exit_on_error = False
    try:
        parsed, unknown = parser.parse_known_intermixed_args(words)
    except argparse.ArgumentError as error:
        raise UserError(f"In {error}. --help lists the keys, and --hydra-help Hydra's flags.") from None
    if unknown:
        name = unknown[0].partition("=")[0]
        hint = overrides.suggestion(name, [*flags.table, *known])
        if not hint:
            keys = [f"{key}=" for key in key_names(settings_class)]
            hint = overrides.suggestion(name.lstrip("-").replace("-", "_"), keys)
        raise UserError(f"There is no flag {name}.{hint} --help lists the keys.")
    for word in parsed.overrides:  # It followed a flag that takes no value.
        if "=" in word:
            overrides.required_type(settings_class, word.partition("=")[0])
        raise _not_a_pair(word)
    return parsed
