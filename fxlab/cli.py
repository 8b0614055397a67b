"""The `fxlab` command, for scripts that are not notebooks. Only `record` imports torch."""

import argparse
import dataclasses
import json
import os
import runpy
import signal
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

import fxlab
from fxlab.errors import FxlabError, MissingFileError, PathError, UnknownNameError


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    options = _parser().parse_args(words)
    if options.run is _record and words[-len(options.args) - 1] == "--":  # argparse drops it, and Python would not
        options.args.insert(0, "--")
    try:
        return int(options.run(options) or 0)
    except FxlabError as error:
        print(f"fxlab: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # as in `fxlab show | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("fxlab", description="Record what torch.compile does, and look at the record.")
    parser.add_argument("--version", action="version", version=f"fxlab {fxlab.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    record = commands.add_parser("record", help="run a script, and save a trace of its compiles")
    record.add_argument("-o", "--output", type=Path, default=Path("run.fxtrace"), help="default: run.fxtrace")
    record.add_argument("--disable", action="append", default=[], metavar="NAME", help="a pattern or pass to leave out")
    record.add_argument("--explain", action="append", default=[], metavar="NAME", help="a pattern to explain too")
    record.add_argument("script", type=Path)
    record.add_argument("args", nargs=argparse.REMAINDER, help="passed on to the script")
    record.set_defaults(run=_record)

    show = commands.add_parser("show", help="list a trace's steps and matches")
    explain = commands.add_parser("explain", help="say why a pattern missed")
    html = commands.add_parser("html", help="write the viewer as one file")
    compare = commands.add_parser("compare", help="say how two traces differ")
    for command, run in ((show, _show), (explain, _explain), (html, _html), (compare, _compare)):
        command.add_argument("trace", type=Path)
        command.set_defaults(run=run)
        if command is not html:
            command.add_argument("--json", action="store_true", help="print JSON")
    show.add_argument("--all", action="store_true", help="also the steps that changed nothing")
    explain.add_argument("pattern", nargs="?", help="default: the nearest misses of all patterns")
    html.add_argument("-o", "--output", type=Path, help="default: beside the trace")
    compare.add_argument("other", type=Path)
    return parser


def _record(options: argparse.Namespace) -> int:
    script, output = options.script, options.output.expanduser().absolute()
    if not script.is_file():
        raise MissingFileError(f"{script} is not a file. Name the Python script to run.")
    if not output.parent.is_dir() or output.is_dir() or _same_file(output, script):
        raise PathError(f"Cannot write the trace to {options.output}. Name a new file in a folder that exists.")
    status, problems = 0, []
    try:
        with fxlab.record(options.disable) as trace:
            status = _run_script(script, options.args)
    except UnknownNameError as error:
        problems.append(error)
    for name in options.explain:  # the trace keeps what it was asked, and one bad name must not lose the run
        try:
            trace.explain(name)
        except UnknownNameError as error:
            problems.append(error)
    trace.title = script.name
    trace.save(output)
    for message in (*problems, f"wrote {options.output}: {repr(trace).strip('<>')}"):
        print(f"fxlab: {message}", file=sys.stderr)
    return status or 2 * bool(problems)


def _same_file(output: Path, source: Path) -> bool:
    return output.expanduser().exists() and output.expanduser().samefile(source.expanduser())


def _run_script(script: Path, args: list[str]) -> int:
    """Run it as `python script args` would, and return its exit status."""
    saved = sys.argv, list(sys.path)
    sys.argv = [str(script), *args]
    sys.path.insert(0, str(script.absolute().parent))
    on_terminate = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the trace is saved
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException as error:
        traceback.print_exc()
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    finally:
        sys.argv, sys.path[:] = saved
        signal.signal(signal.SIGTERM, on_terminate)
    return 0


def _show(options: argparse.Namespace) -> None:
    trace = fxlab.load(options.trace)
    steps, matches = trace.to_frame(), trace.matches()
    if options.json:
        tables = {"steps": steps.to_dict("records"), "matches": matches.to_dict("records")}
        print(json.dumps({"title": trace.title, "versions": dict(trace.versions), **tables}, indent=2))
        return
    print(" · ".join([trace.title or "Trace", *(" ".join(version) for version in trace.versions)]))
    print(repr(trace).strip("<>"))
    for table in (steps if options.all else steps[steps.changed.astype(bool)], matches[matches.matched > 0]):
        if not table.empty:
            print(f"\n{table.to_string(index=False, float_format='{:.4f}'.format)}")
    for step in (step for step in trace.steps if step.error):
        print(f"\n{step.name} failed: {step.error}")


def _explain(options: argparse.Namespace) -> None:
    explanation = fxlab.load(options.trace).explain(options.pattern)
    data = dataclasses.asdict(explanation)
    for miss in data["misses"]:
        del miss["pattern_nodes"], miss["site_nodes"], miss["links"]
    print(json.dumps(data, indent=2) if options.json else explanation)


def _html(options: argparse.Namespace) -> None:
    trace = fxlab.load(options.trace)
    output = options.output or options.trace.with_suffix(".html")
    if _same_file(output, options.trace):
        raise PathError(f"The page would overwrite the trace {output}. Name another file with -o.")
    print(trace.to_html(output))


def _compare(options: argparse.Namespace) -> None:
    comparison = fxlab.compare(options.trace, options.other)
    tables = {name: getattr(comparison, name).reset_index().to_dict("records") for name in ("patterns", "ops")}
    data = {"same": comparison.same, **tables, "diff": comparison.diff}
    print(json.dumps(data, indent=2) if options.json else comparison)
