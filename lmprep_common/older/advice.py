"""Names the keys that keep an older output, where a default that has since changed makes it another job."""

import json

from lmprep_common.identity.same_job import helper_digests
from lmprep_common.messages import some_of
from lmprep_common.reading.readers.registry import PLAIN_TEXT_FORMATS
from lmprep_common.settings import RecordSettings, RunSettings, TokenSettings
from lmprep_common.storage.manifest import Manifest


def advice(old: Manifest, new: Manifest, settings: RunSettings) -> str:
    """A sentence for the refusal of the job `new`, which has `settings`, or nothing."""
    if old.rules >= 3:  # This advice is for releases 0.1 and 0.2.
        return ""
    keys = []
    if isinstance(settings, TokenSettings):
        keys += _keys_for_tokens(old, new, settings)
    if old.settings.get("decontaminate") and new.derived:  # which is the reading of the items, where that adds any
        keys.append("decontaminate_as=strings")
    if isinstance(settings, RecordSettings) and settings.input_format == "auto":
        keys += _keys_for_reading(old, new)
    keeping = f"{' '.join(keys)} keeps it. " if keys else ""
    return keeping + _about_unrecorded(old, new)


def _about_unrecorded(old: Manifest, new: Manifest) -> str:
    """Explains a refusal for want of a record, where nothing need have changed."""
    if old.script.helpers is None:
        unrecorded = [*helper_digests(new.script), *(entry for entry in new.tracked if entry not in old.tracked)]
        return (
            f"{some_of(unrecorded)} may have changed: something there is newer than the manifest, which does not "
            "record it. Touch the manifest if nothing has changed. "
        )
    if not new.command and old.script.values is None:
        return "Its manifest does not record the values that the code had. lm.open reads it as it is. "
    return ""


def _keys_for_reading(old: Manifest, new: Manifest) -> list[str]:
    """A plain text file may now be read otherwise, by a manifest beside it."""
    old_formats = {file.format for file in old.inputs}
    is_read_otherwise = old_formats != {file.format for file in new.inputs}
    if is_read_otherwise and old.settings.get("input") == new.settings.get("input"):
        return [f"input_format={name}" for name in PLAIN_TEXT_FORMATS if old_formats == {name}]
    return []


def _keys_for_tokens(old: Manifest, new: Manifest, settings: TokenSettings) -> list[str]:
    if not (old.tokenizer and new.tokenizer and old.markers and new.markers):
        return []
    keys = []
    if old.tokenizer.sha256 != new.tokenizer.sha256:
        if old.settings["tokenizer"]["path"] != new.settings["tokenizer"]["path"]:
            return []
        if old.tokenizer.vocab_size < new.tokenizer.vocab_size and settings.tokenizer.added_tokens:
            keys.append("tokenizer.added_tokens=false")
    if old.markers.before != new.markers.before and settings.add_bos_token is None:
        keys.append(f"add_bos_token={json.dumps(bool(old.markers.before))}")
    is_eos_given = settings.tokenizer.eos_id is not None or settings.tokenizer.eos_token is not None
    if old.markers.after != new.markers.after and old.tokenizer.eos_id != new.tokenizer.eos_id and not is_eos_given:
        keys.append("tokenizer.declared_eos=true")
    if settings.special_tokens == "auto" and _may_have_matched_special_tokens(old):
        keys.append("special_tokens=match")
    return keys


def _may_have_matched_special_tokens(old: Manifest) -> bool:
    if not old.recipes:  # it is unfinished
        return False
    recipe = old.recipes[0]
    if recipe.special_tokens != "match" or recipe.chat:
        return False
    is_counted = not recipe.own_encoding
    return not is_counted or any(stream.counts.special_tokens_in_text for stream in old.streams)
