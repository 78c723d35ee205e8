"""What a step is: a function over a batch of documents, with what the manifest and `verify` need to know of it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from lmprep_common.reading.docs import Docs
from lmprep_common.reading.files import InputFile
from lmprep_common.storage.manifest import Counts, HashOf, Manifest, MarkerIds, Recipe
from lmprep_common.text.tokenizer import Tokenizer


def _do_nothing(*arguments: object) -> None:
    pass


@dataclass(kw_only=True)
class Step:
    """A function from `Docs` to `Docs`, with its description. A script's bare function is wrapped in one."""

    apply: Callable[[Docs], Docs]
    # If so, what it did is checked and counted, since `verify` cannot repeat it. Only lmprep's own steps say False.
    is_user_code: bool = True
    takes_utf8: bool = False  # if all of a job's steps do, texts may stay bytes, which saves a fifth of its time
    fill_recipe: Callable[[Recipe], None] = _do_nothing  # sets the fields from which `verify` repeats the step
    applies: Collection[str] = ()  # the shared keys that it obeys, of those that run/unapplied_keys.py lists
    libraries: Sequence[str] = ()  # the packages whose version can change the output
    versions: dict[str, str] = field(default_factory=dict)  # the same, for what is no package
    tracked: dict[str, str] = field(default_factory=dict)  # entries of `Manifest.tracked`
    check_inputs: Callable[[Sequence[InputFile]], None] = _do_nothing  # may refuse files that cannot give what it needs
    # May stop the job. It gets the counts so far, and the share of the work that they cover, from 0 to 1.
    check_counts: Callable[[Counts, float], None] = _do_nothing
    warn_about: Callable[[Manifest], None] = _do_nothing  # is called on the finished job

    def __call__(self, docs: Docs) -> Docs:
        return self.apply(docs)


@dataclass(kw_only=True)
class EncodeStep(Step):
    """The one step of a job that sets `docs.ids` and `docs.lengths`."""

    is_user_code: bool = False
    markers: MarkerIds
    tokenizer: Tokenizer | None = None  # without one, the ids are bytes
    is_separated: bool = False  # the script vouches that its documents do not run together, whatever their ids
    has_mask: bool = False  # whether it sets `docs.mask` too
    hash_of: HashOf = HashOf.TEXT  # another only if it sets `docs.content_hashes`
    to_prose: Callable[[str], str] | None = None  # gives what a text says, if the texts are records' JSON


# What a built-in step becomes if its keys turn it off.
NO_STEP = Step(apply=lambda docs: docs, is_user_code=False, takes_utf8=True)
