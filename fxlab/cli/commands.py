"""The commands and their arguments."""

import argparse
import dataclasses
import fnmatch
import functools
import json
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from fxlab.cli.record import Job, record_script, say
from fxlab.errors import FxlabError, MissingFileError, PathError, UsageError, unknown_name
from fxlab.files import as_path
from fxlab.lab.compare import as_trace, compare
from fxlab.trace.cost import format_bytes
from fxlab.trace.kernels import costliest_kinds, count_text, with_names
from fxlab.trace.trace import Trace
from fxlab.trace.version import VERSION

_MOST_BOUNDARIES = 10


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    options = _parser().parse_args(words)
    if options.run is _record and words[-len(options.args) - 1] == "--":  # argparse drops it, and Python would not
        options.args.insert(0, "--")
    try:
        return int(options.run(options) or 0)
    except FxlabError as error:
        say(error)
        return 2
    except BrokenPipeError:  # as in `fxlab show | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "fxlab",
        description="Record what torch.compile does, and look at the record.",
        epilog="`fxlab record` saves the trace also if the script fails or is terminated, and exits with the script's "
        "status. fxlab's own errors exit with 2.",
    )
    parser.add_argument("--version", action="version", version=f"fxlab {VERSION}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    record = commands.add_parser("record", help="run a script, and save a trace of its compiles")
    record.add_argument("-o", "--output", type=Path, default=Path("run.fxtrace"), help="by default run.fxtrace")
    add_names = functools.partial(argparse.ArgumentParser.add_argument, action="append", default=[], metavar="NAME")
    add_names(record, "--disable", help="a pattern or pass to leave out")
    add_names(record, "--explain", help="a pattern to explain too")
    add_names(record, "--pass", dest="passes", help="a function or class to record too")
    record.add_argument("--no-codegen", action="store_true", help="run Inductor's FX passes, and generate no code")
    record.add_argument("script", type=Path, help="a Python file, or a launcher such as torchrun")
    record.add_argument("args", nargs=argparse.REMAINDER, help="passed on to the script")
    record.set_defaults(run=_record)

    show = commands.add_parser("show", help="list a trace's steps and matches")
    explain = commands.add_parser("explain", help="say why a pattern missed")
    html = commands.add_parser("html", help="write the viewer as one file")
    comparing = commands.add_parser("compare", help="say how two traces differ")
    for command, run in ((show, _show), (explain, _explain), (html, _html), (comparing, _compare)):
        command.add_argument("trace", type=Path, help="a saved trace, or an exported program (.pt2) that you trust")
        command.set_defaults(run=run)
        if command is not html:
            command.add_argument("--json", action="store_true", help="print JSON")
    show.add_argument("--all", action="store_true", help="also the steps that changed nothing, or all boundaries")
    show.add_argument("--kernels", action="store_true", help="list the kernels, and why they are apart")
    explain.add_argument("pattern", nargs="?", help="by default the nearest misses of all patterns")
    html.add_argument("-o", "--output", type=Path, help="by default beside the trace")
    comparing.add_argument("other", type=Path, help="the second trace or exported program")
    comparing.add_argument("--check", action="store_true", help="exit with 1 if the other trace has lost a fusion")
    add_names(comparing, "--only", help="check only this pattern, or those of a glob")
    return parser


def _record(options: argparse.Namespace) -> int:
    script, output = options.script, as_path(options.output).absolute()
    if not script.is_file() and (command := shutil.which(script)):  # such as torchrun, if it is written in Python
        with open(command, "rb") as file:
            if (start := file.read(512)).startswith(b"#!") and b"python" in start:
                script = Path(command)
    if not script.is_file():
        raise MissingFileError(f"{script} is not a file. Name the Python script to run.")
    if not output.parent.is_dir() or output.is_dir() or output.resolve() == script.resolve():
        raise PathError(f"Cannot write the trace to {options.output}. Name a new file in a folder that exists.")
    # The script's own name would import it a second time.
    passes = [name.removeprefix(f"{script.stem}.") for name in options.passes]
    job = Job(str(output), script.name, options.disable, passes, options.explain, not options.no_codegen)
    return record_script(job, script, options.args)


def _show(options: argparse.Namespace) -> None:
    trace = as_trace(options.trace)
    if options.kernels:
        return _show_kernels(trace, options)
    steps, matches = trace.to_frame(), trace.matches()
    if options.json:
        tables = {"steps": steps.to_dict("records"), "matches": matches.to_dict("records")}
        tables["graphs"] = list(map(dataclasses.asdict, trace.graphs))
        print(json.dumps({"title": trace.title, "versions": dict(trace.versions), **tables}, indent=2))
        return
    print(" · ".join([trace.title or "Trace", *(" ".join(version) for version in trace.versions)]))
    print(repr(trace).strip("<>"))
    if len(trace.steps) == 1 and not trace.steps[0].changed:  # such as an exported program
        print(f"\n{trace.steps[0].after.code}", end="")
    steps["name"] = [" > ".join((*step.within, step.name)) for step in trace.steps]
    steps = steps.rename_axis("step").reset_index()  # numbered as in the viewer
    for table in (steps if options.all else steps[steps.changed.astype(bool)], matches[matches.matched > 0]):
        if not table.empty:
            print(f"\n{table.to_string(index=False, float_format='{:.4f}'.format)}")
    for graph in (graph for graph in trace.graphs if not graph.part_of):
        if graph.recompile:
            print(f"\n{graph.label} is a recompile of {graph.function} ({graph.source}): {graph.recompile}")
        if graph.graph_break:
            print(f"\n{graph.label} ends in a graph break ({graph.break_source}): {graph.graph_break}")
    for warning in dict.fromkeys(each.warning for step in trace.steps for each in step.rewrites if each.warning):
        print(f"\nWarning: {warning}")
    for step in (step for step in trace.steps if step.error):
        print(f"\n{step.name} failed: {step.error}")


def _show_kernels(trace: Trace, options: argparse.Namespace) -> None:
    kernels, boundaries = trace.kernels(), trace.boundaries()
    if kernels.empty:
        raise UsageError(f"{options.trace} holds no kernels. Record a compile in which Inductor generates code.")
    if options.json:
        # Through pandas, which writes a missing time as null.
        kernel_rows, boundary_rows = (json.loads(table.to_json(orient="records")) for table in (kernels, boundaries))
        print(json.dumps({"kernels": kernel_rows, "boundaries": boundary_rows}, indent=2))
        return
    print(f"{count_text(trace.schedules)}\n")
    print(kernels.drop(columns=["nodes", "function", "code"]).to_string(index=False))
    named = with_names(trace.schedules)
    kinds = [(names, kind) for schedule, names in named for kind in costliest_kinds(schedule, schedule.boundaries)]
    kinds.sort(key=lambda item: -item[1][0].nbytes)
    for names, (first, *alike) in kinds if options.all else kinds[:_MOST_BOUNDARIES]:
        size = format_bytes(first.nbytes) + (f", and {len(alike)} more like it" if alike else "")
        print(f"\n{names[first.first]} | {names[first.second]}: {first.cause}, {size}\n{first.reason}")
    if len(kinds) > _MOST_BOUNDARIES and not options.all:
        print(f"\n{len(kinds) - _MOST_BOUNDARIES} more kinds of boundary cost less. --all lists them.")


def _explain(options: argparse.Namespace) -> None:
    explanation = as_trace(options.trace).explain(options.pattern)
    data = dataclasses.asdict(explanation)
    for miss in data["misses"]:
        del miss["pattern_nodes"], miss["site_nodes"], miss["links"]
    print(json.dumps(data, indent=2) if options.json else explanation)


def _html(options: argparse.Namespace) -> None:
    print(as_trace(options.trace).to_html(options.output or options.trace.with_suffix(".html")))


def _compare(options: argparse.Namespace) -> int:
    if options.only and not options.check:
        raise UsageError("--only chooses the patterns that --check looks at. Pass --check too.")
    comparison = compare(options.trace, options.other)
    checked = _checked_patterns(comparison.traces[0], options.trace, options.only) if options.check else set()
    names = ("patterns", "ops", "kernels", "settings")
    tables = {name: getattr(comparison, name).reset_index().to_dict("records") for name in names}
    first = comparison.first and {name: getattr(comparison.first, name) for name in ("graph", "stage", "name")}
    data = {"same": comparison.same, **tables, "diff": comparison.diff, "lost": comparison.lost, "first": first}
    print(json.dumps(data, indent=2) if options.json else comparison)
    if lost := [name for name in comparison.lost if name in checked]:
        say(f"fusions were lost: {', '.join(lost)}")
        return 1
    return 0


def _checked_patterns(baseline: Trace, path: Path, only: list[str]) -> set[str]:
    """A check that could never fail must not pass in silence."""
    if not baseline.steps:
        raise UsageError(f"{path} has no steps, so the check could never fail. After a launcher, name a worker's file.")
    fired = list(baseline.rewrite_counts())
    if not fired and not only:
        say(f"no pattern rewrote anything in {path}, so there is no fusion to lose.")
    for name in only:
        if not fnmatch.filter(fired, name):
            raise unknown_name(f"pattern that rewrote in {path}", name, fired)
    return {pattern for name in only or ["*"] for pattern in fnmatch.filter(fired, name)}
