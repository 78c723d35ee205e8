"""A file that is parsed in one piece."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Self

from lmprep_common.reading.batches import BadRecord, Batch, BatchRecords, ReadOptions, decode
from lmprep_common.reading.readers.lines import with_lf
from lmprep_common.reading.streams import read_at_most


@dataclass(kw_only=True)
class WholeBatch(Batch):
    """All of a file, which is one document."""

    data: bytes  # of a file that is too large, only enough to tell that

    @classmethod
    def of_stream(cls, head: bytes, stream: IO[bytes], place: str, options: ReadOptions) -> Iterator[Self]:
        """The one batch of a stream, from which `head` has been read already. An empty stream has none."""
        if head:
            yield cls(data=head + read_at_most(stream, options.max_record_bytes + 1))

    @property
    def size(self) -> int:
        return len(self.data)

    def parse(self, options: ReadOptions) -> BatchRecords:
        return BatchRecords.one_a_line([text_of_file(self.data, options)])


def text_of_file(data: bytes, options: ReadOptions) -> str | BadRecord:
    """The text of a saved file, without a BOM and with LF for its line ends, unless it is too large."""
    if len(data) > options.max_record_bytes:
        return options.too_large
    return decode(with_lf(data.removeprefix(codecs.BOM_UTF8)))
