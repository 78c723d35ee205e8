"""Fills in what the manifests of earlier releases lack, as they are loaded."""

import functools
import hashlib
import json
from pathlib import Path
from typing import Any

Json = dict[str, Any]

# The SHA-256 of each script's text as releases 0.1 and 0.2 shipped it. The table is history, and never changes.
_RELEASED_SCRIPTS = Path(__file__).with_name("released_scripts.json")


def upgrade(manifest: Json) -> None:
    """Brings a manifest of release 0.1 or 0.2, as JSON gives it, up to date in place."""
    _upgrade_from_0_2(manifest)
    if "format" not in manifest["inputs"][0]:
        _upgrade_from_0_1(manifest)


def _upgrade_from_0_2(manifest: Json) -> None:
    """Adds what both releases left out."""
    manifest["rules"] = 2
    for job in [manifest, *manifest.get("lineage", [])]:
        job["script"]["is_runnable"] = not job["lmprep_version"].startswith("0.1.")
        _drop_counts_of_files(job["settings"])
    for recipe in manifest.get("recipes", []):
        recipe["has_older_chat_rules"] = bool(recipe.get("chat"))
    for info in manifest.get("streams", []):
        for source in info["sources"]:
            source["hash_of"] = _hash_of(source, manifest["recipes"])
            if source["recipe"] is not None and source["format"].startswith(("tar:", "zip:")):
                manifest["recipes"][source["recipe"]]["reading"]["verbatim_members"] = True
    # Only a job that read a corpus had markers of its own. An export has them for each token set.
    manifest["kind"] = "prepare" if manifest.get("markers") else "export"
    _mark_if_shipped(manifest["script"])
    for job in manifest.get("lineage", []):
        has_read_text = any(counts.get("text_bytes") for counts in job["counts"].values())
        job["kind"] = "prepare" if has_read_text else "export"
        _mark_if_shipped(job["script"])


def _upgrade_from_0_1(manifest: Json) -> None:
    """Adds what only release 0.1 left out. It also listed no dropped documents, which nothing can make up for."""
    manifest["is_cleaning_counted"] = False
    if manifest["kind"] == "export":
        for file in manifest["inputs"]:
            file["format"] = "tokens"
        return
    if manifest.get("streams"):
        for file, source in zip(manifest["inputs"], manifest["streams"][0]["sources"], strict=False):
            file["format"] = source["format"]
    if manifest["script"]["shipped_as"]:
        # A copy could change ids as it wrote them, and nothing noted that. The shipped scripts never did.
        for recipe in manifest.get("recipes", []):
            recipe["own_encoding"] = False


def _hash_of(source: Json, recipes: list[Json]) -> str:
    """Returns the value of `HashOf` that says what the hashes of a source's documents were taken of."""
    if source["recipe"] is None:
        return "ids"
    return "spelling" if recipes[source["recipe"]].get("chat") else "text"


def _drop_counts_of_files(settings: Json) -> None:
    """A mix noted among its settings how many files each source had, though that is no key."""
    sources = settings.get("sources")
    for source in sources.values() if isinstance(sources, dict) else ():
        if isinstance(source, dict) and "weight" in source:
            source.pop("files", None)


def _mark_if_shipped(script: Json) -> None:
    script["shipped_as"] = released_name(script["text"])


def released_name(text: str) -> str | None:
    """Returns the name under which a release shipped a script of exactly this text, if one did."""
    return _released_names().get(hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest())


@functools.cache
def _released_names() -> dict[str, str]:
    """Returns the name of each released script, by the digest of its text."""
    names = {}
    for name, digests in json.loads(_RELEASED_SCRIPTS.read_bytes()).items():
        for digest in digests:
            names[digest] = name
    return names
