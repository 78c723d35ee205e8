"""Renders a chat template as transformers does, and notes which part of the text each message gave."""

import json
from datetime import datetime
from itertools import accumulate
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, runtime, sandbox, utils, visitor

from lmprep_common import UserError
from lmprep_common.chat import BadConversation, Span
from lmprep_common.chat.conversation import Json

TODAY = datetime(2024, 7, 26)  # what Llama 3's templates say when they have no clock
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_POSITIONS = frozenset({"first", "last", "index", "index0"})


class Rendering(NamedTuple):
    """The text of a conversation, and where its parts lie."""

    text: str
    turns: dict[int, Span]  # by message: what the template wrote while one of its loops was at that message
    tagged: list[Span]  # the generation blocks


class Template:
    """A compiled chat template. `named_tokens` are its variables such as `eos_token`."""

    def __init__(self, source: str, named_tokens: dict[str, str]) -> None:
        self.source = source
        self.named_tokens = named_tokens
        environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols])
        environment.filters["tojson"] = _to_json
        environment.filters["_at"] = _Trace.at
        environment.filters["_at_index"] = _Trace.at_index
        environment.filters["_generation"] = _note_generation
        self._variables = {**environment.globals, **_FUNCTIONS, **named_tokens, "documents": None}
        try:
            tree = _TraceLoops().visit(environment.parse(source))
            self._compiled = environment.from_string(tree.set_environment(environment))
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"The chat template has an error in line {error.lineno}: {error.message}") from None
        self.has_tags = any(node.name == "_generation" for node in tree.find_all(nodes.Filter))

    def render(self, messages: list[Json], variables: Json, add_generation_prompt: bool = False) -> Rendering:
        """`variables` holds `tools`, and any that the record sets."""
        trace = _Trace(messages)
        given = self._variables | variables
        given["messages"] = messages
        given["add_generation_prompt"] = add_generation_prompt
        given["_trace"] = trace
        add_piece = trace.pieces.append
        try:
            for piece in self._compiled.root_render_func(self._compiled.new_context(given, shared=True)):
                add_piece(piece)
        except Exception as error:  # a template is a program, and fails in any way on what it does not expect
            raise BadConversation("refused by the template", str(error)) from None
        return trace.rendering()


class _Trace:
    """Follows one rendering. Places are counts of the pieces written so far, so no message's text can mislead it."""

    def __init__(self, messages: list[Json]) -> None:
        self.pieces: list[str] = []
        self.blocks: list[tuple[int, str]] = []  # the place and text of each generation block
        self._turns: dict[int, Span] = {}
        self._numbers = {id(message): number for number, message in enumerate(messages)}
        self._loops: dict[int, tuple[int | None, int]] = {}  # the message that each loop is at, and since which place

    def at(self, loop: int, item: object) -> None:
        """Notes that a loop has come to `item`, which ends its turn at the item before."""
        number, start = self._loops.get(loop, (None, 0))
        end = len(self.pieces)
        # A turn of only white space is none. Its first piece nearly always settles that.
        if number is not None and start < end and (self.pieces[start].strip() or "".join(self.pieces[start:]).strip()):
            self._turns[number] = (start, end)
        self._loops[loop] = (self._numbers.get(id(item)), end)

    def at_index(self, loop: int, items: object, index: int) -> None:
        """Does the same for a loop over the indexes of `items`."""
        if isinstance(items, list) and 0 <= index < len(items):
            self.at(loop, items[index])
        else:
            self.at(loop, None)

    def rendering(self) -> Rendering:
        offsets = list(accumulate(map(len, self.pieces), initial=0))
        turns = {number: (offsets[start], offsets[end]) for number, (start, end) in self._turns.items()}
        tagged = []
        for place, block in self.blocks:
            if self.pieces[place : place + 1] != [block]:
                detail = "a generation tag is in a macro or another block. Put it around the call"
                raise BadConversation("no mask", detail)
            if block:
                tagged.append((offsets[place], offsets[place + 1]))
        return Rendering("".join(self.pieces), turns, tagged)


class _TraceLoops(visitor.NodeTransformer):
    """Makes every loop tell the trace of each item, and of None when it is left."""

    def visit_For(self, loop: nodes.For) -> list[nodes.Node]:
        indexed = _list_indexed_by(loop)
        self.generic_visit(loop)
        if isinstance(loop.target, nodes.Name):
            item = nodes.Name(loop.target.name, "load")
            if indexed:
                loop.body.insert(0, _call_trace("_at_index", loop, nodes.Name(indexed, "load"), item))
            else:
                loop.body.insert(0, _call_trace("_at", loop, item))
        return [loop, _call_trace("_at", loop, nodes.Const(None))]


def _list_indexed_by(loop: nodes.For) -> str | None:
    """For `for i in range(...)`, returns the name in the first `name[i]` of the loop's body."""
    call = loop.iter
    if not (isinstance(call, nodes.Call) and isinstance(call.node, nodes.Name) and call.node.name == "range"):
        return None
    if not isinstance(loop.target, nodes.Name):
        return None
    for lookup in loop.find_all(nodes.Getitem):
        is_by_index = isinstance(lookup.arg, nodes.Name) and lookup.arg.name == loop.target.name
        if is_by_index and isinstance(lookup.node, nodes.Name):
            return lookup.node.name
    return None


def _call_trace(name: str, loop: nodes.For, *arguments: nodes.Expr) -> nodes.Node:
    return nodes.ExprStmt(_filter(nodes.Name("_trace", "load"), name, nodes.Const(id(loop)), *arguments))


def _filter(value: nodes.Expr | None, name: str, *arguments: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(value, name, list(arguments), [], None, None)


class _GenerationTag(ext.Extension):
    """transformers' `{% generation %}` block, which holds the text to train on."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> nodes.Node:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.FilterBlock(body, _filter(None, "_generation", nodes.Name("_trace", "load")))


def _note_generation(block: str, trace: _Trace) -> str:
    trace.blocks.append((len(trace.pieces), block))
    return block


class _Sandbox(sandbox.ImmutableSandboxedEnvironment):
    """Jinja's sandbox, which remembers its verdicts. They depend only on an object's type and the attribute's name."""

    _verdicts: dict[tuple[type, str], bool] = {}  # noqa: RUF012

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        if type(obj) is runtime.LoopContext and attribute in _LOOP_POSITIONS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        verdict = self._verdicts.get((type(obj), attr))
        if verdict is None:
            verdict = super().is_safe_attribute(obj, attr, value)
            self._verdicts[type(obj), attr] = verdict
        return verdict


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """transformers' `tojson`. Unlike Jinja's own, it neither escapes HTML nor sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _Namespace(utils.Namespace):
    """Python and Jinja act on attributes that start with an underscore, so a template may not set them."""

    def __init__(self, /, *pairs: Any, **values: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            _refuse(f"a namespace may not hold {name}")
        super().__setitem__(name, value)


_FUNCTIONS = {
    "raise_exception": _refuse,
    "strftime_now": lambda format: TODAY.strftime(format),
    "namespace": _Namespace,
    "dict": lambda *pairs, **values: dict(*pairs, **values),  # the class itself would offer dict.update
}
