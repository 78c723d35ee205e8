"""The versions of other libraries with which the fast paths are known to change no result."""

from importlib.metadata import version

from lmprep_common.messages import warn

# Each is the start of a version. Add one once all of tests/text, with the slow tests, passes on it.
CHECKED_VERSIONS = {
    "ftfy": ("6.3.1",),
    "gigatoken": ("0.10.",),
    "nltk": ("3.10.",),
    "sentencepiece": ("0.2.",),
    "tokenizers": ("0.22.", "0.23.", "1.0."),
}


def are_checked(*libraries: str) -> bool:
    """Whether the installed version of each library is a checked one. If not, it warns that the job will be slow."""
    for library in libraries:
        installed = version(library)
        if not installed.startswith(CHECKED_VERSIONS[library]):
            warn(f"lmprep's fast paths are not checked with {library} {installed}, so this job goes without, slowly.")
            return False
    return True
