"""Makes up the folders and globs that name some files and not others, for a message to suggest."""

import fnmatch
import glob
import os
import re
import shlex
from collections.abc import Iterator

_MOST_SHOWN = 24


def patterns_for(wanted: set[str], unwanted: set[str], by_ending: bool) -> list[str]:
    """Few patterns that give all of `wanted` and none of `unwanted`.

    With `by_ending`, their folders may hold other files too, so a folder alone will not do.
    """
    root = _common_start([*wanted, *unwanted]).rpartition("/")
    folder = root[0] + root[1]
    wanted_names = sorted(path.removeprefix(folder) for path in wanted)
    unwanted_names = [path.removeprefix(folder) for path in unwanted]
    return _patterns_in(folder, wanted_names, unwanted_names, by_ending)


def as_argument(key: str, patterns: list[str]) -> str:
    """The word of a shell command that sets `key` to these patterns."""
    if len(patterns) == 1:
        return f"{key}={shlex.quote(patterns[0])}"
    items = [_as_list_item(pattern) for pattern in patterns[:_MOST_SHOWN]]
    word = f"{key}={shlex.quote('[' + ','.join(items) + ']')}"
    if len(patterns) > _MOST_SHOWN:
        word += f" (and so on, for {len(patterns) - _MOST_SHOWN:,} more)"
    return word


def _patterns_in(folder: str, wanted: list[str], unwanted: list[str], by_ending: bool) -> list[str]:
    """`folder` is empty or ends in a slash. The others are paths from there."""
    if len(wanted) == 1 and "/" not in wanted[0]:
        return [folder + wanted[0]]
    if not unwanted and not by_ending:
        return [folder.removesuffix("/")]
    here = [path for path in wanted if "/" not in path]
    below: dict[str, list[str]] = {}
    for path in wanted:
        child, slash, rest = path.partition("/")
        if slash:
            below.setdefault(child, []).append(rest)
    if len(below) > 1:
        any_depth = _glob_for(wanted, [part for path in unwanted for part in path.split("/")])
        if any_depth:
            return [f"{glob.escape(folder)}**/{any_depth}"]
    patterns = [folder + name for name in here]
    if len(here) > 1:
        at_this_depth = _glob_for(here, [path.partition("/")[0] for path in unwanted] + list(below))
        if at_this_depth:
            patterns = [glob.escape(folder) + at_this_depth]
    for child, inner in below.items():
        inner_unwanted = [path.removeprefix(f"{child}/") for path in unwanted if path.startswith(f"{child}/")]
        patterns += _patterns_in(f"{folder}{child}/", inner, inner_unwanted, by_ending)
    return patterns


def _glob_for(wanted: list[str], unwanted_names: list[str]) -> str | None:
    """A glob for the last parts of `wanted` that matches none of the other names, which may be folders'."""
    names = [path.rpartition("/")[2] for path in wanted]
    for candidate in _candidates(names):
        if not fnmatch.filter(unwanted_names, candidate):
            return candidate
    return None


def _candidates(names: list[str]) -> Iterator[str]:
    """Globs that match all of `names`, the widest first, since more such files may come."""
    common_end = _common_start([name[::-1] for name in names])[::-1]
    ending = glob.escape("".join(common_end.partition(".")[1:]))
    yield f"*{ending}"
    start = _common_start(names).partition(".")[0]
    yield f"{glob.escape(re.sub(r'[0-9]+$', '', start))}*{ending}"
    for word in re.findall("[a-zA-Z]+", names[0]):
        if all(fnmatch.fnmatchcase(name, f"*{word}*{ending}") for name in names):
            yield f"*{word}*{ending}"
    if all(name[0].isdigit() for name in names):
        yield f"[0-9]*{ending}"


def _common_start(texts: list[str]) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071  # by characters, and also for URLs


def _as_list_item(pattern: str) -> str:
    if re.search(r"""[,\[\]'"\s]""", pattern):
        return '"' + pattern.replace('"', '\\"') + '"'
    return pattern
