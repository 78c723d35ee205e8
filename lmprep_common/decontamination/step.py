"""The step that drops documents which hold an evaluation item."""

import logging
import unicodedata

from lmprep_common import UserError
from lmprep_common.decontamination.files import ItemOptions
from lmprep_common.decontamination.index import index_of
from lmprep_common.messages import counted, warn
from lmprep_common.reading.detect import format_of
from lmprep_common.reading.docs import Docs
from lmprep_common.reading.inputs import find_inputs
from lmprep_common.settings import CleaningSettings, JobSettings
from lmprep_common.steps.step import Step
from lmprep_common.storage.manifest import Decontamination, Recipe

log = logging.getLogger(__name__)


def decontamination_step(settings: JobSettings) -> Step:
    """Reads and indexes the items that `settings.decontaminate` names."""
    options = ItemOptions(
        keys=tuple(settings.decontaminate_keys or ()),
        ngram=settings.ngram,
        as_published=settings.decontaminate_as == "published",
    )
    use_ftfy = isinstance(settings, CleaningSettings) and settings.ftfy
    try:
        files = find_inputs(
            settings.decontaminate,
            lambda name: format_of(name, text="lines"),
            output_dir=settings.output_dir,
            key="decontaminate",
            may_overlap=True,
        )
        index = index_of(tuple(files), options, settings.min_item_words, use_ftfy)
    except UserError as error:
        raise UserError(f"In decontaminate: {error}") from None
    _report(index.facts)

    def apply(docs: Docs) -> Docs:
        items = index.ngrams.matches(docs.prose())
        is_contaminated = items >= 0
        places = [index.places[item] for item in items[is_contaminated].tolist()]
        return docs.drop(is_contaminated, "contaminated", places)

    def fill_recipe(recipe: Recipe) -> None:
        recipe.decontaminated = index.facts

    tracked = {f"decontaminate={name}": digest for name, digest in index.digests.items()}
    versions = {"unicode": unicodedata.unidata_version}
    return Step(apply=apply, is_user_code=False, fill_recipe=fill_recipe, versions=versions, tracked=tracked)


def _report(facts: Decontamination) -> None:
    log.info("Read %s to decontaminate against.", counted(facts.items, "evaluation item"))
    if not facts.too_short:
        return
    key = "min_item_words" if facts.min_words and facts.min_words < facts.ngram else "ngram"
    shortfall = f"fewer than {key}={facts.min_words or facts.ngram} words"
    if facts.too_short == facts.items:
        raise UserError(f"In decontaminate: every item has {shortfall}, so none could match. Lower {key}.")
    warn(
        f"{facts.too_short:,} of {counted(facts.items, 'evaluation item')} cannot match, having {shortfall}, too few "
        f"to tell from ordinary text. The first: {'; '.join(facts.short_places[:3])}. The manifest lists more."
    )
