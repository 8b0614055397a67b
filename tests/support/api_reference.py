"""The API reference, made from the docstrings. As a script, it rewrites docs/api.md: `make api`."""

import argparse
import functools
import inspect
import re
import textwrap
from pathlib import Path

import fxlab
from fxlab.cli.commands import _parser
from fxlab.compiler.backend import Backend
from fxlab.lab.switches import Switches
from fxlab.measure.opportunities import Opportunities
from fxlab.measure.own_kernel import KernelTrial
from fxlab.measure.results import Profile, Result, Verification
from fxlab.trace.compare import Comparison
from fxlab.trace.explanation import Difference
from fxlab.trace.records import Node, Rewrite

PAGE = Path(__file__).parents[2] / "docs" / "api.md"
# Public, although users get them from a call and never by name.
RETURNED = (
    Switches,
    Result,
    Verification,
    Profile,
    Opportunities,
    KernelTrial,
    Comparison,
    Backend,
    Difference,
    Rewrite,
    Node,
)
CALLED_BY_FXLAB = (fxlab.Pattern.rule, fxlab.Lowering.adapt, fxlab.Lowering.build, Result.measurements)
CHAPTERS = {
    "Labs": "explore Lab Switches",
    "Measurements": "Result Verification Profile Opportunities KernelTrial",
    "Traces": "record load compare Trace Step Rewrite Snapshot Node Comparison",
    "Explanations": "Explanation Miss Difference",
    "Patterns, pipelines and backends": "Pattern Pipeline backend Backend Lowering",
    "Several ranks": "distributed.simulate distributed.run distributed.RankError",
    "Example models": "examples.llama examples.gpt examples.dit examples.convnet",
    "Errors": "FxlabError FxlabWarning",
}
INTRODUCTION = """# API reference

This page lists every public name. They will keep working in later releases, and everything else is internal. It is made
from the docstrings by `make api`, so `fxlab.explore?` in a notebook shows the same text. The examples assume
`import torch, fxlab`, and the tests run them.
"""


def top_level():
    named = {name: getattr(fxlab, name) for name in fxlab.__all__}
    for prefix in ("examples", "distributed"):
        module = named.pop(prefix)
        named |= {f"{prefix}.{name}": getattr(module, name) for name in module.__all__}
    return named | {cls.__name__: cls for cls in RETURNED}


def members(value):
    """The methods and properties that fxlab gives a class. Of nodes and rewrites, only the attributes are public."""
    for name, member in vars(value).items() if inspect.isclass(value) and value not in (Node, Rewrite) else ():
        member = getattr(member, "__func__", member)
        is_code = inspect.isfunction(member) or isinstance(member, property | functools.cached_property)
        if is_code and not name.startswith("_") and member not in CALLED_BY_FXLAB:
            yield name, member


def _call(name, value):
    """Without the annotations, which the text says in words."""
    if not inspect.isfunction(value) and "Args:" not in value.__doc__:
        return name
    given = inspect.signature(value).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in given if each.name not in ("self", "cls")]
    return f"{name}{inspect.Signature(plain)}"


def _markdown(docstring):
    prose, *sections = re.split(r"^(Args|Attributes|Returns|Yields|Raises|Example):\n", docstring, flags=re.M)
    parts = [prose.strip()]
    for title, indented in zip(sections[::2], sections[1::2], strict=True):
        body = textwrap.dedent(indented).strip()
        if title == "Example":
            parts.append(f"```pycon\n{body}\n```")
        elif title in ("Args", "Attributes"):
            parts.append(re.sub(r"^([*\w]+):", r"- `\1`:", body, flags=re.M).replace("\n    ", "\n  "))
        else:
            body = re.sub(r"^(\w+Error): If", r"`\1` if", body, flags=re.M) if title == "Raises" else body
            parts.append(f"**{title}:** " + body.replace("\n    ", "\n"))
    return "\n\n".join(parts)


def _entries(name, value):
    yield f"### {name}"
    if _call(name, value) != name:
        yield f"`{_call(name if value in RETURNED else f'fxlab.{name}', value)}`"
    yield _markdown(inspect.cleandoc(value.__doc__))
    for attribute, member in members(value):
        yield f"#### `{_call(f'{name}.{attribute}', member)}`"
        yield _markdown(inspect.cleandoc(member.__doc__))


def _commands():
    (commands,) = (action for action in _parser()._actions if isinstance(action, argparse._SubParsersAction))
    for choice in commands._choices_actions:
        yield f"### fxlab {choice.dest}\n\n{choice.help.capitalize()}."
        actions = commands.choices[choice.dest]._actions[1:]
        yield "\n".join(f"- `{', '.join(each.option_strings) or each.dest}`: {each.help}." for each in actions)


def text():
    named, parts = top_level(), [INTRODUCTION.strip()]
    assert sorted(named) == sorted(" ".join(CHAPTERS.values()).split()), "each public name needs a chapter"
    for title, names in CHAPTERS.items():
        parts += [f"## {title}", *(part for name in names.split() for part in _entries(name, named[name]))]
    return "\n\n".join([*parts, "## The command line", _parser().epilog, *_commands()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text(), encoding="utf-8")
