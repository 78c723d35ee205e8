"""Checks tokens against the text they came from. Only the manifest's data is used, never its script text."""

from dataclasses import dataclass
from typing import NamedTuple

from lmprep_common import UserError
from lmprep_common.inspect.findings import Findings
from lmprep_common.inspect.moved_files import new_places
from lmprep_common.inspect.opening import tokens_in
from lmprep_common.inspect.second_encoder import Encoded, SecondEncoder
from lmprep_common.inspect.source_scan import Line, SourceScan
from lmprep_common.messages import counted, some_of
from lmprep_common.reading.files import InputFile, describe
from lmprep_common.storage.manifest import Recipe, Source
from lmprep_common.tokens.document_set import Document
from lmprep_common.tokens.own_set import OwnSet
from lmprep_common.tokens.token_set import TokenSet


@dataclass(frozen=True, kw_only=True)
class SourceCheckOptions:
    samples: int  # how many documents of each token set are tokenized again, besides its first and last
    seed: int
    workers: int
    source_dir: str | None  # the folder that the sources have moved to


class _Reading(NamedTuple):
    """One file as one recipe read it. An export's splits share these, and a mix may have read a file in two ways."""

    path: str
    format: str
    recipe: int
    digest: str | None


class SourceCheck:
    """Checks the sets of one output. It reads each source once, however many splits draw on it."""

    def __init__(self, own_sets: list[OwnSet], options: SourceCheckOptions, findings: Findings) -> None:
        self._options = options
        self._findings = findings
        self._recipes = own_sets[0].recipes
        self._sources = [source for each in own_sets for source in each.info.sources]
        token_sets = filter(None, map(tokens_in, own_sets))
        self._samples = {token_set: self._sample_of(token_set) for token_set in token_sets}
        self._unchanged: set[_Reading] = set()
        self._texts: dict[tuple[_Reading, int], str] = {}  # of the sampled documents, by file and line

    def run(self) -> int:
        """Adds to the findings, and gives the number of sources that have changed."""
        files = self._find_files()
        for number in range(len(self._recipes)):
            self._read({reading: file for reading, file in files.items() if reading.recipe == number})
        changed = dict.fromkeys(file.path for reading, file in files.items() if reading not in self._unchanged)
        if files:
            problems = [f"{path} has changed since it was tokenized" for path in changed]
            paths = {file.path for file in files.values()}
            self._findings.add(f"the text of {counted(len(paths), 'source')}", problems)
        for token_set, documents in self._samples.items():
            with self._findings.about(token_set):
                self._compare(token_set, documents)
        return len(changed)

    def _sample_of(self, token_set: TokenSet) -> list[Document]:
        if not len(token_set):
            return []
        drawn = token_set.at_random(self._options.samples, self._options.seed)
        return token_set.pick(sorted({0, len(token_set) - 1, *drawn}))

    def _find_files(self) -> dict[_Reading, InputFile]:
        """Describes the sources that can be read, and reports the others."""
        sources = self._sources
        readings = dict.fromkeys(filter(None, map(_reading_of, sources)))
        source_dir = self._options.source_dir
        moved = {}
        if source_dir is not None:
            moved = new_places((reading.path for reading in readings), source_dir)
        files = {}
        gone = set()
        for reading in readings:
            try:
                files[reading] = describe(moved.get(reading.path, reading.path), reading.format)
            except (OSError, UserError):
                gone.add(reading.path)

        foreign = {source.path for source in sources if source.recipe is None}
        if foreign:
            self._findings.unchecked.append(f"sources that are another tool's tokens: {some_of(sorted(foreign))}")
        if gone and source_dir is None:
            advice = "If they have moved, give source_dir=FOLDER"
            self._findings.unchecked.append(f"sources that are gone: {some_of(sorted(gone))}. {advice}")
        elif gone:
            self._findings.unchecked.append(f"sources that are not in {source_dir} either: {some_of(sorted(gone))}")
        return files

    def _read(self, files: dict[_Reading, InputFile]) -> None:
        """Reads the files of one recipe, notes which are unchanged, and keeps the texts of the sampled documents."""
        if not files:
            return
        readings = list(files)
        scan = SourceScan(list(files.values()), self._recipes[readings[0].recipe], self._options.workers)
        numbers = {}
        for number, reading in enumerate(readings):
            if reading.digest == scan.digests[number]:
                numbers[reading] = number
        self._unchanged.update(numbers)

        wanted = set()
        for token_set, documents in self._samples.items():
            for document in documents:
                source = _reading_of(token_set.info.sources[document.source])
                if source and source in numbers:
                    wanted.add(Line(numbers[source], document.line))
        for line, text in scan.texts_at(wanted).items():
            self._texts[readings[line.file], line.line] = text

    def _compare(self, token_set: TokenSet, documents: list[Document]) -> None:
        """Tokenizes the sampled documents again."""
        if not token_set.info.markers or not token_set.tokenizer_facts:
            self._findings.unchecked.append("tokenizing again: the output's tokenizer or markers are unknown")
            return
        encoders: dict[int, SecondEncoder] = {}
        problems = []
        compared = 0
        excused: dict[str, int] = {}
        for document in documents:
            reading = _reading_of(token_set.info.sources[document.source])
            if not reading or reading not in self._unchanged:
                continue
            recipe = self._recipes[reading.recipe]
            if reading.recipe not in encoders:
                encoders[reading.recipe] = SecondEncoder(token_set, recipe)
            text = self._texts.get((reading, document.line))
            is_right = text is not None and encoders[reading.recipe].gives(text, _stored(token_set, document))
            excuse = None if is_right else _why_it_may_differ(recipe)
            if excuse:
                excused[excuse] = excused.get(excuse, 0) + 1
                continue
            compared += 1
            if not is_right:
                origin = token_set.origin(document.source, document.line)
                problems.append(f"{token_set.path}: document {document.number} is not {origin}")
        for excuse, count in excused.items():
            self._findings.unchecked.append(f"{count} sampled documents that differ: {excuse}")
        if compared:
            self._findings.add(f"{compared} documents, tokenized again with the reference libraries", problems)


def _reading_of(source: Source) -> _Reading | None:
    if source.recipe is None:
        return None
    return _Reading(source.path, source.format, source.recipe, source.digest)


def _stored(token_set: TokenSet, document: Document) -> Encoded:
    ids = token_set.tokens.read(document.start, document.stop)
    mask = token_set.loss_mask.read(document.start, document.stop)
    return Encoded(ids.tolist(), mask.tolist())


def _why_it_may_differ(recipe: Recipe) -> str | None:
    """Gives the reason why a recipe does not tell all about a document's tokens, if there is one."""
    if recipe.edited_by_script or recipe.own_encoding is not False:
        return "the script edits texts or has its own encoding"
    if recipe.has_older_chat_rules:
        return "they were made by earlier rules for chat"
    return None
