"""`fxlab record` on scripts that move, fail, or leave the compiling to other processes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fxlab
from fxlab.cli import main

COMPILE = "import torch; torch.compile(lambda x: x.sin(), backend='eager')(torch.ones(4))"
OWN_PASS = """
import torch
def drop_sin(gm):
    gm.graph.find_nodes(op="call_method", target="sin")[0].target = "clone"
drop_sin(torch.fx.symbolic_trace(lambda x: x.sin()))
"""
LAUNCHER = """
import multiprocessing, subprocess, sys
def work():
    import torch
    torch.compile(lambda x: x.cos(), backend="eager")(torch.ones(4))
if __name__ == "__main__":
    subprocess.run([sys.executable, "-c", "print('no compile')"], check=True)
    subprocess.run([sys.executable, "child.py"], check=True)
    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start()
    worker.join()
"""


@pytest.fixture
def record(tmp_path, monkeypatch):
    def run(text, *options):
        (tmp_path / "script.py").write_text(text)
        return main(["record", *options, "script.py"])

    monkeypatch.chdir(tmp_path)
    return run


def test_the_script_has_the_file_and_arguments_that_python_gives_it(record):
    checks = "import os, sys; assert sys.argv == ['script.py']; os.chdir(os.path.dirname(__file__))"
    assert record(f"{checks}; {COMPILE}") == 0 and fxlab.load("run.fxtrace").steps


def test_a_good_trace_is_replaced_neither_by_an_empty_one_nor_by_a_page(record, tmp_path):
    record(COMPILE)
    kept = (tmp_path / "run.fxtrace").read_bytes()
    (tmp_path / "other").write_bytes(kept)
    assert record("import no_such_module") == 1 and main(["html", "other", "-o", "run.fxtrace"]) == 2
    assert (tmp_path / "run.fxtrace").read_bytes() == kept


@pytest.mark.parametrize("name", ["drop_sin", "script.drop_sin", "__main__.drop_sin"])
def test_a_pass_of_the_script_itself_can_be_named(record, name):
    assert record(OWN_PASS, "--pass", name) == 0
    assert [(step.name, step.changed) for step in fxlab.load("run.fxtrace").steps] == [("drop_sin", True)]


def test_a_recording_that_sees_nothing_says_how_to_name_a_pass(record, capsys):
    assert record(OWN_PASS) == 2 and "--pass NAME" in capsys.readouterr().err
    assert record(OWN_PASS, "--pass", "drop_sine") == 2


@pytest.mark.slow
def test_each_child_that_compiles_gets_a_file(tmp_path):
    (tmp_path / "launcher.py").write_text(LAUNCHER)
    (tmp_path / "child.py").write_text(COMPILE)
    subprocess.run([sys.executable, "-m", "fxlab", "record", "launcher.py"], cwd=tmp_path, check=True)
    ops = [list(fxlab.load(path).steps[0].after.op_counts()) for path in tmp_path.glob("run.pid*.fxtrace")]
    assert sorted(ops) == [["Tensor.cos"], ["Tensor.sin"]]


@pytest.mark.slow
def test_each_rank_of_torchrun_gets_a_file(tmp_path, monkeypatch):
    (tmp_path / "rank.py").write_text(COMPILE)
    # Meeting through a file, torchrun starts no server. Its usual one would listen on every interface.
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint={tmp_path / 'store'}", "--rdzv-conf=store_type=file"]
    torchrun = ["torchrun", "--nproc-per-node=2", "--local-addr=127.0.0.1", *meeting, "rank.py"]
    subprocess.run([sys.executable, "-m", "fxlab", "record", *torchrun], cwd=tmp_path, check=True)
    for rank in (0, 1):
        (path,) = tmp_path.glob(f"run.rank{rank}.pid*.fxtrace")
        assert "sin" in fxlab.load(path).steps[0].after.code
    assert main(["compare", "--check", str(tmp_path / "run.fxtrace"), str(path)]) == 2  # the launcher's is empty


def test_an_exported_program_is_shown_and_compared(tmp_path, capsys):
    program = torch.export.export(torch.nn.Tanh(), (torch.ones(2),))
    torch.export.save(program, tmp_path / "m.pt2")
    assert main(["show", str(tmp_path / "m.pt2")]) == 0 and "aten.tanh" in capsys.readouterr().out
    assert main(["html", str(tmp_path / "m.pt2")]) == 0 and (tmp_path / "m.html").exists()
    assert fxlab.compare(program, tmp_path / "m.pt2").same
    assert "start" in str(fxlab.compare(program, torch.fx.symbolic_trace(torch.nn.Tanh())))


def test_compare_names_where_two_runs_part_and_checks_for_lost_fusions(tmp_path, capsys):
    lab = fxlab.explore(lambda x: torch.nn.functional.silu(x) * x.cos(), torch.ones(8))
    fused = str(lab.trace.save(tmp_path / "fused"))
    lab.patterns["silu_mul"] = False
    unfused = str(lab.trace.save(tmp_path / "unfused"))
    difference = fxlab.compare(fused, unfused)
    assert difference.first.name == "fuse" and difference.settings.loc["silu_mul"].tolist() == ["pattern", "on", "off"]
    assert (
        difference.explanations["silu_mul"].misses[0].cause == "not_run" and fxlab.compare(lab, unfused).first is None
    )
    assert [main(["compare", "--check", *pair]) for pair in ((fused, unfused), (unfused, fused))] == [1, 0]
    assert main(["compare", fused, unfused]) == 0 and "fusions were lost: silu_mul" in capsys.readouterr().err
    main(["compare", "--json", fused, unfused])
    data = json.loads(capsys.readouterr().out)
    assert data["first"]["name"] == "fuse" and [row["name"] for row in data["settings"]] == ["silu_mul"]


def test_the_check_can_be_kept_to_some_patterns_and_says_when_it_cannot_fail(tmp_path, capsys):
    twice = fxlab.Pattern(lambda x: x.neg().neg(), lambda x: x.clone(), [torch.ones(8)], name="twice")
    lab = fxlab.explore(
        lambda x: torch.nn.functional.silu(x) * x.neg().neg(), torch.ones(8), patterns=[twice, "silu_mul"]
    )
    paths = []
    for name in ("twice", "silu_mul"):
        paths.append(str(lab.trace.save(tmp_path / name)))
        lab.patterns[name] = False
    assert [main(["compare", "--check", "--only", name, *paths]) for name in ("tw*", "silu_mul", "thrice")] == [1, 0, 2]
    assert main(["compare", "--only", "twice", *paths]) == 2
    assert main(["compare", "--check", str(lab.trace.save(tmp_path / "none")), paths[0]]) == 0
    assert "no fusion to lose" in capsys.readouterr().err


def test_show_has_the_passes_round_a_step_and_the_warnings_of_its_rewrites(tmp_path, capsys):
    def lower(gm):
        torch.fx.subgraph_rewriter.replace_pattern_with_filters(gm, lambda x: x * 2, lambda x: -x, ignore_literals=True)

    with fxlab.record(passes=[lower]) as trace:
        lower(torch.fx.symbolic_trace(lambda x: x * 3))
    main(["show", str(trace.save(tmp_path / "t"))])
    shown = capsys.readouterr().out
    assert "lower > replace_pattern" in shown and "is 3 where the pattern has 2" in shown


@pytest.mark.slow
def test_a_trace_keeps_the_inductor_settings_that_differ():
    traces = []
    for options in ({}, {"pattern_matcher": False}):
        with fxlab.record() as trace:
            torch.compile(lambda x: x @ x + x, options=options)(torch.ones(4, 4))
        traces.append(trace)
    difference = fxlab.compare(*traces)
    assert difference.settings.second.to_dict() == {"pattern_matcher": "False"} and difference.lost
