"""Finds the input files. Only files that describe a folder, such as a manifest, are opened here."""

import dataclasses
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from lmprep_common import OUTPUTS_DIR, UserError
from lmprep_common.messages import counted, printable, some_of, warn
from lmprep_common.reading.described import OwnOutput, own_outputs_among, saved_data_sets, unlisted_by_saved_data_sets
from lmprep_common.reading.files import InputFile, describe
from lmprep_common.reading.local_files import each_once, expand, walk
from lmprep_common.reading.remote.store import Stamp
from lmprep_common.reading.side_files import data_among
from lmprep_common.reading.table_logs import require_no_table_log
from lmprep_common.urls import is_url, without_secrets

log = logging.getLogger(__name__)


def patterns_of(given: object) -> list[str]:
    """The `input` key as a list."""
    items = given if isinstance(given, list) else [given]
    return [os.path.expanduser(str(item)) for item in items]


def find_inputs(
    given: Any,
    format_for: Callable[[str], str | None],
    files_filter: str | None = None,
    *,
    output_dir: str | None = None,
    download_from: str | None = None,
    key: str = "input",
    is_format_given: bool = False,
    may_overlap: bool = False,
) -> list[InputFile]:
    """Every file that `given`, the value of `key`, names: once, and sorted.

    `format_for` gives a name's format, or None for a file that the script cannot use. `is_format_given` says that the
    user chose that format. With `may_overlap`, a folder or glob may hold several splits, or the same data twice.
    """
    search = _Search(
        format_for=format_for,
        files_filter=files_filter,
        output_dir=os.path.realpath(os.path.expanduser(output_dir)) if output_dir else None,
        download_from=download_from,
        key=key,
        is_format_given=is_format_given,
        may_overlap=may_overlap,
    )
    patterns = patterns_of(given)
    if not patterns:
        raise UserError(f"{key}=[] names no files.")
    _require_distinct_urls(patterns)
    found = []
    for pattern in patterns:
        found += search.files_of(pattern)
    if search.left_out:
        log.info("Left out, as not data: %s", printable(some_of(sorted(search.left_out), 10)))
    inputs, repeats = each_once(found)
    if repeats:
        warn(f"named or linked twice, but read once: {some_of(repeats, 3)}. mix_tokens repeats data.")
    kinds = Counter(map(_kind_of, inputs))
    log.info("Reading %s.", ", ".join(f"{counted(count, 'file')} as {kind}" for kind, count in kinds.items()))
    return inputs


@dataclasses.dataclass(kw_only=True)
class _Search:
    """The arguments of `find_inputs`, and what it has left out so far."""

    format_for: Callable[[str], str | None]
    files_filter: str | None
    output_dir: str | None
    download_from: str | None
    key: str
    is_format_given: bool
    may_overlap: bool
    left_out: set[str] = dataclasses.field(default_factory=set)

    def files_of(self, pattern: str) -> list[InputFile]:
        """The data files that one file's name, folder, glob or URL stands for."""
        found = self._all_at(pattern)
        if is_url(pattern):
            pattern = without_secrets(pattern)
        formats = self._formats_of(found)
        outputs = own_outputs_among(found, formats)
        is_one_file = list(found) == [pattern]
        if not is_one_file:
            formats = self._data_only(found, formats, outputs, pattern)
        if not self.is_format_given:
            for output in outputs:
                formats.update({path: "blocks" for path in output.text_files if path in formats})
        self.left_out.update(found.keys() - formats.keys())
        if not formats:
            raise UserError(self._nothing_found(pattern, outputs))
        files = [self._described(path, format, found[path]) for path, format in formats.items()]
        if not is_one_file and not self.may_overlap:
            from lmprep_common.reading.overlaps import require_one_corpus, require_one_snapshot

            require_one_snapshot(files, self.key)
            require_one_corpus(each_once(files)[0], outputs, pattern, self.key)
        return files

    def _all_at(self, pattern: str) -> dict[str, Stamp | None]:
        """Every file, data or not. A remote one comes with its size and version."""
        if is_url(pattern):
            from lmprep_common.reading.remote.listing import files_at  # on use, for start-up time

            return dict(files_at(pattern, self.files_filter))
        if os.path.isfile(pattern):
            return {pattern: None}
        never_entered = {os.path.realpath(OUTPUTS_DIR / "logs")}
        if self.output_dir:
            never_entered.add(self.output_dir)
        searched = pattern
        if os.path.isdir(pattern):
            searched = os.path.join(pattern, self.files_filter or "")
        found: dict[str, Stamp | None] = {}
        for match in expand(searched):
            found.update(dict.fromkeys(walk(match, pattern, never_entered, self.left_out)))
        return found

    def _formats_of(self, paths: Iterable[str]) -> dict[str, str]:
        formats = {}
        for path in paths:
            format = self.format_for(path)
            if format:
                formats[path] = format
        return formats

    def _data_only(
        self, found: dict[str, Stamp | None], formats: dict[str, str], outputs: list[OwnOutput], pattern: str
    ) -> dict[str, str]:
        """Those of `formats` that are data. All came from `pattern`, which is a folder or a glob."""
        data = set(data_among(formats, pattern))
        data -= unlisted_by_saved_data_sets(saved_data_sets(found, self.key, self.may_overlap), data)
        is_all_listed = not self.files_filter and (os.path.isdir(pattern) or not any(map(pattern.count, "*?[")))
        for output in outputs:
            data -= output.other_files
            if self._is_own_earlier_output(output, data):
                data -= output.data_files
            elif is_all_listed:
                output.require_whole(found)
                data |= output.data_files & formats.keys()
        kept = {path: format for path, format in formats.items() if path in data}
        require_no_table_log([path for path, format in kept.items() if format == "parquet"], found, self.key)
        return kept

    def _is_own_earlier_output(self, output: OwnOutput, data: set[str]) -> bool:
        """Whether the job wrote `output` itself, into the folder that it reads."""
        if os.path.realpath(output.folder) != self.output_dir:
            return False
        names = {os.path.basename(path) for path in data - output.data_files}
        return any(source.name in names for source in output.sources)

    def _described(self, path: str, format: str, stamp: Stamp | None) -> InputFile:
        if stamp:
            file = InputFile(path, stamp.size, 0, format, stamp.version)
        else:
            file = describe(os.path.abspath(path), format)
        return dataclasses.replace(file, is_format_guessed=not self.is_format_given)

    def _nothing_found(self, pattern: str, outputs: list[OwnOutput]) -> str:
        message = f"No input files at {pattern if is_url(pattern) else os.path.abspath(pattern)}"
        if self.files_filter and (os.path.isdir(pattern) or is_url(pattern)):
            message += f" match files_filter={self.files_filter}"
        message += "."
        if self.left_out:
            message += f" Left out, as not data: {some_of(sorted(self.left_out))}."
        if outputs and not any(output.data_files for output in outputs):
            message += " These are finished tokens, which export_tokens.py and mix_tokens.py read."
        if self.download_from:
            message += f" Get the corpus from {self.download_from} and put it there, or set $LMPREP_DATA or data_root."
        return f"{message} {self.key}= takes a file, a folder, a glob, a URL or a list of them."


def _require_distinct_urls(patterns: list[str]) -> None:
    """A file is known by its URL without secrets, so that must be enough to tell two apart."""
    by_public_url: dict[str, str] = {}
    for pattern in filter(is_url, patterns):
        url = without_secrets(pattern)
        if by_public_url.setdefault(url, pattern) != pattern:
            raise UserError(f"Two inputs differ only in the login or query of {url}. Download them first.")


def _kind_of(file: InputFile) -> str:
    kind = file.format.removesuffix(":auto")
    return f"{kind}.{file.compression}" if file.compression else kind
