"""The result of `action=verify`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from lmprep_common import UserError
from lmprep_common.inspect.labelled import labelled
from lmprep_common.tokens.document_set import DocumentSet


@dataclass
class Findings:
    """Each list holds lines for the user."""

    passed: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    repairs: list[str] = field(default_factory=list)  # commands

    def __str__(self) -> str:
        return labelled(
            {"ok": self.passed, "not checked": self.unchecked, "FAILED": self.problems[:50], "to repair": self.repairs}
        )

    def add(self, check: str, problems: list[str]) -> None:
        """Records the problems that a check found or, if there are none, that it passed."""
        if problems:
            self.problems += problems
        else:
            self.passed.append(check)

    @contextmanager
    def about(self, document_set: DocumentSet) -> Iterator[None]:
        """Adds a set's name to the checks that pass meanwhile, if its output has other sets."""
        first = len(self.passed)
        yield
        if document_set.manifest and len(document_set.manifest.streams) > 1:
            self.passed[first:] = [f"{check} ({document_set.info.name})" for check in self.passed[first:]]

    @contextmanager
    def catching_errors(self) -> Iterator[None]:
        """Records a `UserError` as a problem, so that the other outputs are still checked."""
        try:
            yield
        except UserError as error:
            self.problems.append(str(error))
