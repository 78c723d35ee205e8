"""Refuses an archive whose members would be left out or refused if it were a folder.

None is left out here, since `verify` must find the same documents in an archive under every release.
"""

from lmprep_common import UserError
from lmprep_common.reading.files import InputFile
from lmprep_common.reading.overlaps import overlap_among
from lmprep_common.reading.side_files import NO_DATA_FOLDER

_MOST_NAMES = 10_000  # of each format; an archive may have millions of members


class MemberChecks:
    """Is told of an archive's members as they go by. `place` names the archive in messages."""

    def __init__(self, place: str) -> None:
        self._place = place
        self._by_format: dict[str, list[InputFile]] = {}

    def add(self, name: str, format: str) -> None:
        self._require_no_side_file(name, format)
        members = self._by_format.setdefault(format, [])
        if len(members) < _MOST_NAMES:
            members.append(InputFile(f"/{name}", size=0, mtime_ns=0, format=format))
            if len(members).bit_count() == 1:  # early, but not after every member
                self.require_one_corpus()

    def require_one_corpus(self) -> None:
        members = [member for of_format in self._by_format.values() for member in of_format]
        overlap = overlap_among(members)
        if overlap:
            first = min(overlap.first).removeprefix("/")
            second = min(overlap.second).removeprefix("/")
            way_out = "Unpack it, and name the files that you want."
            if len(self._by_format) == 1:
                way_out += f" To read them all, set input_format={members[0].format}."
            raise UserError(f"In {self._place}, {first} and {second} {overlap.relation}. {way_out}")

    def _require_no_side_file(self, name: str, format: str) -> None:
        for part in name.split("/"):
            if part not in (".", "..") and NO_DATA_FOLDER.fullmatch(part):
                raise UserError(
                    f"{self._place} holds {name}, which is hidden or a backup, and so probably not data. Unpack the "
                    f"archive and give its folder, from which such files are left out. To read every member as "
                    f"{format}, set input_format={format}."
                )
