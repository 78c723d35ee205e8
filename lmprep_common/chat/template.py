"""Renders a chat template as transformers does, and notes which part of the text each message gave."""

import json
from datetime import datetime
from itertools import accumulate
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox, utils, visitor

from lmprep_common import UserError
from lmprep_common.chat import BadConversation, Span
from lmprep_common.chat.records import Message, Tools

TODAY = datetime(2024, 7, 26)  # what Llama 3's templates say when they have no clock
_DICT_ATTRIBUTES = frozenset(dir(dict))


class Rendering(NamedTuple):
    text: str
    turns: dict[int, Span]  # by message: what the template wrote while one of its loops was at that message
    tagged: list[Span]  # the generation blocks


class Template:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols])
        environment.filters |= {"tojson": _to_json, "_at": _Trace.at, "_generation": _note_generation}
        self.source, self.special_tokens = source, special_tokens
        self._variables = {**environment.globals, **_FUNCTIONS, **special_tokens, "documents": None}
        try:
            tree = _TraceLoops().visit(environment.parse(source))
            self._compiled = environment.from_string(tree.set_environment(environment))
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"The chat template has an error in line {error.lineno}: {error.message}") from None
        self.has_tags = any(node.name == "_generation" for node in tree.find_all(nodes.Filter))

    def render(self, messages: list[Message], tools: Tools, prompt: bool = False) -> Rendering:
        trace = _Trace(messages)
        given = {"messages": messages, "tools": tools, "add_generation_prompt": prompt, "_trace": trace}
        try:
            for piece in self._compiled.root_render_func(self._compiled.new_context(self._variables | given, True)):
                trace.pieces.append(piece)
        except Exception as error:  # a template is a program, and fails in any way on what it does not expect
            raise BadConversation("refused by the template", str(error)) from None
        text, places = "".join(trace.pieces), [0, *accumulate(map(len, trace.pieces))]
        if not all(trace.pieces[piece : piece + 1] == [block] for piece, block in trace.tagged):
            raise BadConversation("no mask", "a generation tag is in a macro or another block. Put it around the call")
        turns = {number: (places[first], places[last]) for number, (first, last) in trace.turns.items()}
        return Rendering(text, turns, [(places[piece], places[piece + 1]) for piece, block in trace.tagged if block])


class _Trace:
    """Places are counts of the pieces written so far. No text is searched, so no text can mislead."""

    def __init__(self, messages: list[Message]) -> None:
        self.pieces: list[str] = []
        self.turns: dict[int, Span] = {}
        self.tagged: list[tuple[int, str]] = []
        self._numbers = {id(message): number for number, message in enumerate(messages)}
        self._loops: dict[int, tuple[int | None, int]] = {}

    def at(self, loop: int, item: object) -> None:
        number, start = self._loops.get(loop, (None, 0))
        if number is not None and any(map(str.strip, self.pieces[start:])):
            self.turns[number] = start, len(self.pieces)
        self._loops[loop] = self._numbers.get(id(item)), len(self.pieces)


class _TraceLoops(visitor.NodeTransformer):
    """Makes every loop call `_Trace.at` with each item, and with None when it is left."""

    def visit_For(self, loop: nodes.For) -> list[nodes.Node]:
        def at(item: nodes.Expr) -> nodes.Node:
            return nodes.ExprStmt(_filter(nodes.Name("_trace", "load"), "_at", nodes.Const(id(loop)), item))

        self.generic_visit(loop)
        if isinstance(loop.target, nodes.Name):
            loop.body.insert(0, at(nodes.Name(loop.target.name, "load")))
        return [loop, at(nodes.Const(None))]


def _filter(value: nodes.Expr | None, name: str, *arguments: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(value, name, list(arguments), [], None, None)


class _GenerationTag(ext.Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> nodes.Node:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.FilterBlock(body, _filter(None, "_generation", nodes.Name("_trace", "load")))


def _note_generation(block: str, trace: _Trace) -> str:
    trace.tagged.append((len(trace.pieces), block))
    return block


class _Sandbox(sandbox.ImmutableSandboxedEnvironment):
    """The same verdicts, sooner: they depend only on an object's type and the attribute's name."""

    _verdicts: dict[tuple[type, str], bool] = {}  # noqa: RUF012

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if (verdict := self._verdicts.get((type(obj), attr))) is None:
            verdict = self._verdicts[type(obj), attr] = super().is_safe_attribute(obj, attr, value)
        return verdict


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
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
