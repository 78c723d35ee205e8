"""Opens any finished output. The common module's `Finder` opens only those of tokens or text."""

from lmprep_common.documents.record_set import RecordSet
from lmprep_common.tokens.document_set import DocumentSet
from lmprep_common.tokens.finding import Finder, NoTokensError, PathName, absolute, manifests_in, token_sets_of
from lmprep_common.tokens.own_set import OwnSet
from lmprep_common.tokens.token_set import TokenSet


def sets_at(finder: Finder, path: PathName) -> list[DocumentSet]:
    """Opens all sets at a path, as `Finder.all_at` does, and those of records too."""
    place = absolute(path)
    try:
        found: list[DocumentSet] = list(finder.all_at(place))
    except NoTokensError:
        found = []
    opened = {each.manifest_path for each in found}
    candidates = [] if found else [place]
    if place.is_dir():
        candidates = manifests_in(place)
    return found + [RecordSet(each) for each in candidates if each not in opened]


def own_sets_of(manifest_path: PathName) -> list[OwnSet]:
    """Opens the sets of one finished job, in the order of its keys or splits."""
    try:
        return list(token_sets_of(manifest_path))
    except NoTokensError:
        return [RecordSet(absolute(manifest_path))]


def tokens_in(document_set: DocumentSet) -> TokenSet | None:
    """Gives the set if it holds a tokenizer's ids, and None if it holds text or records."""
    if isinstance(document_set, TokenSet) and not document_set.format.is_text:
        return document_set
    return None
