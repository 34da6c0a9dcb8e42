"""Jinja as transformers sets it up for chat templates, on a budget and with `Marked` strings."""

import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from jaxggml.models._text import budget
from jaxggml.models._text.marked import Marked, Safe, added, as_markup, joined, mirrored

# Templates apply these to the whole chat for each message. They make no text, so only time counts.
_SELECTING = {
    *("attr", "count", "d", "default", "first", "items", "last", "length", "list", "map"),
    *("reject", "rejectattr", "reverse", "select", "selectattr"),
}


def render(source: str, messages: Sequence[Any], variables: Mapping[str, Any]) -> str:
    try:
        with budget.limited(messages, variables):
            return _compiled(source).render(variables, messages=messages)
    except Exception as error:  # A template is a program, and can fail in any way.
        raise ValueError(f"the chat template failed: {str(error) or repr(error)}") from error


@functools.lru_cache(16)
def _compiled(source: str) -> Template:
    sandbox = _Sandbox()
    return sandbox.from_string(_Instrument().visit(sandbox.parse(source)).set_environment(sandbox))


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})
    concat = staticmethod(joined)

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        del self.globals["lipsum"]
        self.globals |= {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
        filters: dict[str, Any] = self.filters | {"tojson": _to_json, "safe": Safe.of}
        self.filters = {name: _charged(name, function) for name, function in filters.items()}
        self.filters |= {function.__name__: function for function in _HOOKS}
        self.tests = {name: _timed(function) for name, function in self.tests.items()}

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget.charge(budget.of_operator(operator, left, right))
        if operator == "+" and isinstance(left, str) and isinstance(right, str):
            return added(left, right)
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        subject = getattr(function, "__self__", None) if not isinstance(function, Macro) else None
        # Jinja passes its own variables along, under names with an underscore.
        arguments = [*args, *(value for name, value in kwargs.items() if not name.startswith("_"))]
        if isinstance(function, Macro | LoopContext) or function is Namespace:
            budget.charge()
        elif isinstance(subject, str) and function.__name__ == "join" and args:
            args = (list(args[0]), *args[1:])
            budget.charge(budget.of_call("join", args[0], [subject]))
        elif isinstance(subject, str | int):
            budget.charge(budget.of_call(function.__name__, subject, arguments))
        else:
            budget.charge(budget.size_of(arguments))
        return super().call(context, function, *args, **kwargs)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if (wrap := super().wrap_str_format)(value) is None:
            return None

        def on(text: str, *args: Any, **kwargs: Any) -> str:
            safe = wrap(
                getattr(str.__str__(text) if type(text) is Marked else text, value.__name__)
            )
            assert safe is not None
            return safe(*args, **kwargs)

        def format_(*args: Any, **kwargs: Any) -> Any:
            budget.charge(budget.of_format("{", value.__self__, [args, kwargs]))
            return mirrored(on, value.__self__, *args, **kwargs)

        return format_


def _timed(function: Any) -> Callable[..., Any]:
    @functools.wraps(function)
    def timed(*args: Any, **kwargs: Any) -> Any:
        budget.charge()
        return function(*args, **kwargs)

    return timed


def _charged(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    if name in _SELECTING:
        return _timed(function)
    first = int(hasattr(function, "jinja_pass_arg"))  # Jinja passes some filters its own state.

    @functools.wraps(function)
    def charged(*args: Any, **kwargs: Any) -> Any:
        state, (subject, *rest) = args[:first], args[first:]
        if name == "join":
            subject = list(subject)
            if not rest:
                kwargs.setdefault("d", Marked(""))  # A plain separator would give a plain result.
        budget.charge(budget.of_call(name, subject, [*rest, *kwargs.values()]))
        return mirrored(functools.partial(function, *state), subject, *rest, **kwargs)

    return charged


# The syntax tree calls these hooks as filters. Asking for the context keeps Jinja from evaluating
# them as it compiles, which would write their results into Python source as plain strings.


@pass_context
def _literal(context: Context, text: str) -> str:
    return as_markup(text)


@pass_context
def _counted(context: Context, value: Any) -> Any:
    budget.charge(budget.size_of(value))
    return value


@pass_context
def _concatenated(context: Context, values: Sequence[Any]) -> str:
    sizes = list(map(budget.size_of, values))
    longest = max((len(value) for value in values if isinstance(value, str)), default=0)
    budget.charge(sum(sizes) - longest)  # As for `+`.
    return joined(map(str, values))


@pass_context
def _stepped(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        budget.charge()
        yield item


_HOOKS = (_literal, _counted, _concatenated, _stepped)


class _Instrument(NodeTransformer):
    """Puts the hooks into a template's syntax tree."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        match node := super().generic_visit(node):
            case nodes.Const(value=str(text)) | nodes.TemplateData(data=text):
                return _hooked(_literal, nodes.Const(text), node)
            case nodes.Concat(nodes=parts):
                return _hooked(_concatenated, nodes.List(parts), node)
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load"):
                return _hooked(_counted, node, node)
            case nodes.Output():
                node.nodes = [_hooked(_counted, part, part) for part in node.nodes]
            case nodes.For():
                node.iter = _hooked(_stepped, node.iter, node)
        return node


def _hooked(hook: Callable[..., Any], value: nodes.Node, place: nodes.Node) -> nodes.Expr:
    call = nodes.Filter(value, hook.__name__, [], [], None, None)
    call.set_lineno(place.lineno)
    return call


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    # Jinja's own filter escapes HTML and everything outside ASCII.
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
