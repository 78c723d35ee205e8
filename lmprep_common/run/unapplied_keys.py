"""Refuses a shared key that is on, but that none of a script's steps obeys. Its output would only seem to follow it."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from lmprep_common.identity.code import syntax_tree
from lmprep_common.settings import CleaningSettings, RunSettings, TokenSettings
from lmprep_common.steps.pipeline import Pipeline
from lmprep_common.steps.where import WhereSettings, conditions_of
from lmprep_common.storage.manifest import ScriptText

_LIBRARY = "lmprep_common"


class _Request(NamedTuple):
    """A key that asks for something."""

    key: str
    spelled: str  # with its value
    way_out: str
    by_hand: tuple[str, ...] = ()  # a script whose code uses one of these names is taken to apply the key itself


def problem_with_keys(settings: RunSettings, pipeline: Pipeline, script: ScriptText) -> str | None:
    """Words the first key that would do nothing, if there is one."""
    applied = {key for step in pipeline.steps for key in step.applies}
    has_own_encoder = pipeline.recipe(pipeline.options.keys[0]).own_encoding
    runs_script_code = has_own_encoder or any(step.is_user_code for step in pipeline.steps)
    for request in _requests_in(settings):
        if request.key not in applied and not (runs_script_code and _may_apply_by_hand(script, request.by_hand)):
            return f"{request.spelled} would do nothing. {request.way_out}"
    return None


def _requests_in(settings: RunSettings) -> Iterator[_Request]:
    if isinstance(settings, WhereSettings):
        for condition in conditions_of(settings):
            yield _Request("where", str(condition), "Put lm.where(settings) among the script's steps.")
    if isinstance(settings, CleaningSettings):
        add_step = "Put lm.clean(settings) among the script's steps"
        if settings.ftfy:
            yield _Request("ftfy", "ftfy=true", f"{add_step}, or give ftfy=false.", ("ftfy", "lm.clean"))
        if settings.normalizer:
            way_out = f"{add_step}, or give normalizer=null."
            yield _Request(
                "normalizer", f"normalizer={settings.normalizer}", way_out, ("normalizer", "normalize", "lm.clean")
            )
    if isinstance(settings, TokenSettings) and settings.add_bos_token:
        way_out = "Only lm.encode obeys it. Leave it out, or have the script's own encoding read it."
        yield _Request("add_bos_token", "add_bos_token=true", way_out, ("add_bos_token", "start_ids", "bos_id"))


def _may_apply_by_hand(script: ScriptText, names: tuple[str, ...]) -> bool:
    """Tells whether the script or a helper uses one of `names`. A variable, comment or string is no use."""
    if not names:
        return False
    if not script.is_file:  # its code cannot be read
        return True
    trees = filter(None, map(syntax_tree, [script.text, *(script.helpers or {}).values()]))
    return any(name in names for tree in trees for name in _names_used_in(tree))


def _names_used_in(tree: ast.Module) -> Iterator[str]:
    """Yields the attributes that are read and the names that are imported. lmprep's own are given as `lm.NAME` too."""
    ours: set[str] = set()  # the names under which lmprep's modules are imported
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
            ours.update(alias.asname or alias.name for alias in node.names if alias.name.startswith(_LIBRARY))
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module
            yield from (alias.name for alias in node.names)
            if node.module.startswith(_LIBRARY):
                yield from (f"lm.{alias.name}" for alias in node.names)
                ours.update(alias.asname or alias.name for alias in node.names)
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=owner, attr=name, ctx=ast.Load()):
                yield name
                if ast.unparse(owner) in ours:
                    yield f"lm.{name}"
            case ast.Call(func=ast.Name(id="getattr"), args=[_, ast.Constant(value=str(name)), *_]):
                yield name
