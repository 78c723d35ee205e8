"""The CRC-32 of each local input, by which it is known again after its time or place has changed.

Each worker sums the bytes of its batch, or else the range of the file that it was unpacked from, while that is in the
page cache. The layout combines those sums.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from lmprep_common.reading.batches import Batch
from lmprep_common.reading.files import InputFile, require_unchanged
from lmprep_common.reading.readers.lines import LineBatch
from lmprep_common.storage.files import checksum_of, combined, crc32
from lmprep_common.urls import is_url


class RangeChecksum(NamedTuple):
    offset: int
    size: int
    crc: int


def checksum_of_batch(batch: Batch, stored: range) -> RangeChecksum:
    """Sums the bytes that a batch was read from. `stored` are those of its file that it stands for."""
    if isinstance(batch, LineBatch) and batch.offset is not None:
        return RangeChecksum(batch.offset, len(batch.data), crc32(batch.data))
    return checksum_of_range(batch.file, stored)


def checksum_of_range(file: InputFile, stored: range) -> RangeChecksum:
    """Sums these bytes of a file. A remote file is known by its version, and is not read."""
    if is_url(file.path) or not stored:
        return RangeChecksum(stored.start, size=0, crc=0)
    crc = checksum_of(Path(file.path), stored.start, len(stored))
    require_unchanged(file)
    return RangeChecksum(stored.start, len(stored), crc or 0)


def checksum_of_file(file: InputFile, ranges: Iterable[RangeChecksum]) -> str | None:
    """Combines the ranges' checksums, in hex digits. Only gaps between them are read."""
    if is_url(file.path):
        return None
    chain = []
    position = 0
    # Two runs may have cut a compressed file's ranges at other bytes, since unpacking reads ahead.
    for each in ranges:
        if each.offset >= position:
            chain += [checksum_of_range(file, range(position, each.offset)), each]
            position = each.offset + each.size
    chain.append(checksum_of_range(file, range(position, file.size)))
    return f"{combined((each.size, each.crc) for each in chain):08x}"
