"""Tar, zip and lm_dataformat's containers. A member is one document, unless it is a file of records itself."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO

from lmprep_common import UserError
from lmprep_common.reading.batches import BadRecord, Batch, BatchRecords, ReadOptions, decode_record
from lmprep_common.reading.detect import (
    HEAD_BYTES,
    SHARD_ENDING,
    format_of,
    holds_json_lines,
    is_text_format,
    json_as_text_error,
    say_once,
    starts_as_jsonl,
)
from lmprep_common.reading.files import InputFile, translate_read_errors
from lmprep_common.reading.readers.member_checks import MemberChecks
from lmprep_common.reading.readers.tar import Member, tar_members
from lmprep_common.reading.readers.text import text_batches
from lmprep_common.reading.readers.whole import text_of_file
from lmprep_common.reading.side_files import NON_DATA_NAMES
from lmprep_common.reading.streams import compression_of, decompressed, read_at_most

_HARD_LINK = BadRecord("hard link", "it repeats an earlier member. To read it again, unpack the archive")
_ADDED_BY_MACOS = ("._", ".DS_Store")  # to any archive that it makes
_MEMBER_OVERHEAD = 64
_DAT_LENGTH_DIGITS = 16


@dataclass(kw_only=True)
class MembersBatch(Batch):
    """Members of an archive, each of which is a document."""

    unit = "record"

    members: list[tuple[str, bytes | None]] = field(default_factory=list)  # name and data; None for a hard link
    # OpenWebText's articles and the records of a .dat were never saved files, so a BOM or CR in them is text.
    is_verbatim: bool = False

    @property
    def size(self) -> int:
        return sum(len(data) for _, data in self.members if data)

    def parse(self, options: ReadOptions) -> BatchRecords:
        to_text = decode_record if self.is_verbatim or options.verbatim_members else text_of_file
        texts = [_HARD_LINK if data is None else to_text(data, options) for _, data in self.members]
        return BatchRecords.one_a_line(texts, [name for name, _ in self.members])


@dataclass(kw_only=True)
class ShardBatch(Batch):
    """An OpenWebText shard that lay inside a tar. Unpacking it is left to the worker, as xz is most of the work."""

    is_shard = True

    packed: bytes

    @property
    def size(self) -> int:
        return len(self.packed)

    def parse(self, options: ReadOptions) -> BatchRecords:
        place = f"{self.file.path} ({self.member})"
        articles = MembersBatch(is_verbatim=True)
        with translate_read_errors(place):
            members = tar_members(decompressed(io.BytesIO(self.packed), "xz"))
            for batch in _archive_batches(members, "auto", place, options, is_guessed=False):
                if not isinstance(batch, MembersBatch):
                    raise UserError(f"{place} holds {batch.member}, which is no article. Unpack the archive first.")
                articles.members += batch.members
        return articles.parse(options)


def tar_batches(file: InputFile, raw: IO[bytes], options: ReadOptions) -> Iterator[Batch]:
    members = tar_members(decompressed(raw, file.compression))
    name = file.path.lower()
    # OpenWebText's articles are text, whatever they quote.
    is_guessed = file.is_format_guessed and not name.endswith(SHARD_ENDING)
    # Any other bare .xz is a tar only to prepare_openwebtext.py, and so holds articles too.
    is_verbatim = name.endswith(".xz") and not name.endswith(".tar.xz")
    return _archive_batches(members, file.member_format, file.path, options, is_guessed, is_verbatim)


def zip_batches(file: InputFile, raw: IO[bytes], options: ReadOptions) -> Iterator[Batch]:
    return _archive_batches(_zip_members(raw), file.member_format, file.path, options, file.is_format_guessed)


def dat_batches(file: InputFile, raw: IO[bytes], options: ReadOptions) -> Iterator[Batch]:
    members = _dat_members(decompressed(raw, "zst"), options)
    return _archive_batches(members, "whole", file.path, options, is_guessed=False, is_verbatim=True)


def _archive_batches(
    members: Iterable[Member],
    input_format: str,
    place: str,
    options: ReadOptions,
    is_guessed: bool,
    is_verbatim: bool = False,
) -> Iterator[Batch]:
    documents: list[tuple[str, bytes | None]] = []
    size = 0
    documents_before = 0
    checks = MemberChecks(place)  # which is told of nothing if the user gave the format
    for name, stream in members:
        if not _is_data(name):
            continue
        if stream is None:
            documents.append((name, None))
            continue
        stream, format = _with_format(name, stream, input_format)
        is_document = format == "whole" and not compression_of(name)
        if is_document:
            data = read_at_most(stream, options.max_record_bytes + 1)
            if is_guessed and holds_json_lines(data):
                raise json_as_text_error(f"{place} ({name})", format)
            if is_guessed and data:
                checks.add(name, format)
            documents.append((name, data))
            size += len(name) + len(data) + _MEMBER_OVERHEAD
        if documents and (size >= options.batch_bytes or not is_document):
            yield MembersBatch(members=documents, lines_before=documents_before, is_verbatim=is_verbatim)
            documents_before += len(documents)
            documents = []
            size = 0
        if not is_document:
            if is_guessed:
                checks.add(name, format)
            with translate_read_errors(f"{place} ({name})"):
                yield from _inner_batches(name, stream, format, place, options, is_guessed)
    checks.require_one_corpus()
    if documents:
        yield MembersBatch(members=documents, lines_before=documents_before, is_verbatim=is_verbatim)


def _is_data(name: str) -> bool:
    last_part = name.rpartition("/")[2]
    if last_part.startswith(_ADDED_BY_MACOS):
        return False
    if NON_DATA_NAMES.fullmatch(last_part):
        say_once(f"Left out of an archive, as not data: {last_part}")
        return False
    return True


def _with_format(name: str, stream: IO[bytes], input_format: str) -> tuple[IO[bytes], str]:
    """A member's stream and its format. A name may say nothing, as those of the JSONL files in wiki_zh's zip."""
    format = format_of(name, input_format, unnamed="jsonl" if compression_of(name) else "")
    if format:
        return stream, format
    buffered = io.BufferedReader(stream)  # type: ignore[type-var]
    if starts_as_jsonl(buffered.peek(HEAD_BYTES)):
        return buffered, "jsonl"
    return buffered, "whole"


def _inner_batches(
    name: str, stream: IO[bytes], format: str, place: str, options: ReadOptions, is_guessed: bool
) -> Iterator[Batch]:
    """The batches of a member that is a file of records."""
    if name.lower().endswith(SHARD_ENDING):
        packed = read_at_most(stream, options.max_record_bytes + 1)
        if len(packed) > options.max_record_bytes:
            raise UserError(f"{place} ({name}) is larger than max_record_bytes. Raise that, or unpack the archive.")
        yield ShardBatch(packed=packed, member=name)
    elif is_text_format(format):
        for batch in text_batches(stream, compression_of(name), format, f"{place} ({name})", options, is_guessed):
            batch.member = name
            yield batch
    else:
        raise UserError(f"{place} holds {name}, which cannot be read inside an archive. Unpack the archive first.")


def _zip_members(raw: IO[bytes]) -> Iterator[Member]:
    import zipfile

    with zipfile.ZipFile(raw) as archive:
        for member in archive.infolist():
            if member.is_dir():
                continue
            try:
                stream = archive.open(member)
            except RuntimeError as error:  # it is encrypted, or Python lacks its compression method
                raise zipfile.BadZipFile(error) from None
            with stream:
                yield member.filename, stream


def _dat_members(stream: IO[bytes], options: ReadOptions) -> Iterator[Member]:
    """Reads lm_dataformat's oldest container, in which each text follows its length."""
    while header := stream.read(_DAT_LENGTH_DIGITS):
        if len(header) < _DAT_LENGTH_DIGITS or not header.isdigit():
            raise EOFError(f"a record does not start with {_DAT_LENGTH_DIGITS} digits")
        remaining = int(header)
        data = stream.read(min(remaining, options.max_record_bytes + 1))
        remaining -= len(data)
        while remaining and (skipped := stream.read(min(remaining, 1 << 20))):
            remaining -= len(skipped)
        if remaining:
            raise EOFError("it ends in the middle of a record")
        yield "", io.BytesIO(data)
