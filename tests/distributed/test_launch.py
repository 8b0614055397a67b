"""Starting ranks, getting their results, and ending them all whatever happens."""

import json
import linecache
import os
import signal
import subprocess
import sys
import threading
import time
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from distributed.sockets import listening_addresses

import fxlab
from fxlab.distributed import RankError, run
from fxlab.distributed.worker import pack_result

TESTS = str(Path(__file__).parents[1])
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def leave_pids(folder, rank):
    """Of this rank and of a child of its own, once all ranks are there."""
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])
    (Path(folder) / f"{rank}.pids").write_text(f"{os.getpid()} {child.pid}")
    dist.barrier()


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def wait_for(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def assert_all_gone(folder):
    pids = [pid for file in folder.glob("*.pids") for pid in file.read_text().split()]
    assert len(pids) == 4
    wait_for(lambda: not any(map(is_running, pids)), 10)


def failure_of(folder, misbehave, **options):
    """Rank 1 misbehaves while rank 0 waits for it in a collective."""

    def fn(rank):
        leave_pids(folder, rank)
        return misbehave() if rank == 1 else dist.all_reduce(torch.ones(1))

    with pytest.raises(RankError) as caught:
        run(fn, 2, **options)
    assert_all_gone(folder)
    return caught.value


@pytest.mark.slow
@on_linux
def test_results_output_and_loopback(tmp_path, capsys):
    class Local:
        value = 7

    def fn(rank):
        from distributed.parallel_models import reduce

        leave_pids(tmp_path, rank)
        print("hello from", rank, end="")
        return reduce(torch.tensor([rank + 1.0])), Local(), listening_addresses(os.getpid())

    environment, handler = dict(os.environ), signal.getsignal(signal.SIGINT)
    for total, local, addresses in run(fn, 2):
        assert (type(total), total.item(), type(local), addresses) == (torch.Tensor, 3, Local, ["127.0.0.1"])
    assert sorted(capsys.readouterr().out.splitlines()) == ["[rank 0] hello from 0", "[rank 1] hello from 1"]
    assert (dict(os.environ), signal.getsignal(signal.SIGINT)) == (environment, handler)
    assert_all_gone(tmp_path)


@pytest.mark.slow
def test_a_model_from_a_notebook_cell(monkeypatch):
    cell = """
import torch, fxlab
SCALE = 3
class Scaled(torch.nn.Module):
    def forward(self, x):
        return x.sin() * SCALE
def fn(rank):
    return fxlab.explore(torch.nn.Sequential(Scaled()), torch.ones(2)).trace
"""
    notebook = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    monkeypatch.setitem(linecache.cache, "cell.py", (len(cell), None, cell.splitlines(keepends=True), "cell.py"))
    exec(compile(cell, "cell.py", "exec"), vars(notebook))
    (graph,) = run(notebook.fn, 1)[0].final_graphs().values()
    assert (graph.by_name["mul"].source, graph.by_name["mul"].source_text) == ("cell.py:6", "return x.sin() * SCALE")


@pytest.mark.slow
def test_a_rank_that_raises(tmp_path):
    def divide():
        return 1 / 0

    error = failure_of(tmp_path, divide)
    assert error.ranks == (1,)
    assert str(error).startswith("Rank 1 raised ZeroDivisionError") and "return 1 / 0" in str(error)


@pytest.mark.slow
def test_a_syntax_error_on_a_rank_is_named():
    with pytest.raises(RankError, match=r"^Rank 0 raised SyntaxError: "):
        run(lambda rank: compile("1 +", "cell.py", "eval"), 1)


@pytest.mark.slow
def test_a_rank_that_dies(tmp_path):
    def crash():
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()

    error = failure_of(tmp_path, crash)
    assert error.ranks == (1,)
    assert str(error).startswith("Rank 1 was killed by signal 6") and "in crash" in str(error)


@pytest.mark.slow
def test_a_rank_that_hangs(tmp_path):
    def dawdle():
        time.sleep(600)

    before, after = str(failure_of(tmp_path, dawdle, timeout=15)).split("Rank 1 was at")
    assert "within 15 s" in before and "in all_reduce" in before and "in dawdle" in after


@pytest.mark.slow
def test_a_rank_that_returns_too_early(tmp_path):
    assert "Rank 1 had returned: every rank must call the same collectives" in str(failure_of(tmp_path, lambda: None))


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_or_killed_caller_leaves_no_rank(tmp_path, how):
    # A function of __main__, in a script without a main guard: as in a notebook.
    (tmp_path / "script.py").write_text(f"""
import signal, sys, time, fxlab
sys.path.insert(0, {TESTS!r})
signal.signal(signal.SIGINT, signal.default_int_handler)
def fn(rank):
    from distributed.test_launch import leave_pids
    leave_pids({str(tmp_path)!r}, rank)
    time.sleep(600)
try:
    fxlab.distributed.run(fn, 2)
except KeyboardInterrupt:
    print("interrupted", flush=True)
    time.sleep(600)
""")
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE, env=environment) as caller:
        try:
            wait_for(lambda: sum(bool(file.read_text()) for file in tmp_path.glob("*.pids")) == 2, 90)
            caller.send_signal(how)
            assert caller.stdout.readline() == (b"interrupted\n" if how == signal.SIGINT else b"")
            assert_all_gone(tmp_path)
        finally:
            caller.kill()


@pytest.mark.slow
@on_linux
def test_torchrun(tmp_path):
    (tmp_path / "script.py").write_text(f"""
import json, os, pathlib, torch, torch.distributed as dist, fxlab
from distributed import on_ranks, parallel_models, sockets
rank = int(os.environ["RANK"])
dist.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=int(os.environ["WORLD_SIZE"]))
model, x, expected = on_ranks.sharded(parallel_models.MLP, parallel_models.by_hand, 2)
lab = fxlab.explore(model, x)
with torch.no_grad():
    error = on_ranks.distance(torch.compile(model, backend=fxlab.backend())(x), expected)
times = lab.benchmark(seconds=0.1).table.median_ms.tolist()
addresses = sockets.listening_addresses(os.getpid(), os.getppid())
found = [lab.verify().ok, error < 1e-5, parallel_models.collectives(lab), addresses, times]
pathlib.Path({str(tmp_path)!r}, f"{{rank}}.json").write_text(json.dumps(found))
dist.destroy_process_group()
""")
    # Files stand in for torchrun's TCP stores, which would listen on every interface.
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={tmp_path}/rendezvous"]
    settings = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": TESTS}
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    with subprocess.Popen([*command, *rendezvous, tmp_path / "script.py"], env=os.environ | settings) as torchrun:
        try:
            assert torchrun.wait(180) == 0
        finally:
            torchrun.terminate()  # it then ends its ranks
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first == second
    assert first[:4] == [True, True, ["all_gather_matmul", "matmul_reduce_scatter"], ["127.0.0.1"]]


def test_what_cannot_travel_is_named():
    from distributed.parallel_models import MLP, by_dtensor

    lab, lock = fxlab.explore(torch.sin, torch.ones(2)), threading.Lock()
    with pytest.raises(fxlab.FxlabError, match=r"cannot be sent back: it holds a Lab.*\.trace"):
        pack_result({"lab": lab})
    with fxlab.distributed.simulate(2), pytest.raises(fxlab.FxlabError, match=r"DTensor.*full_tensor"):
        pack_result(by_dtensor(MLP()).up.weight)
    with pytest.raises(fxlab.FxlabError, match=r"cannot be sent to the ranks.*lock.*inside the function"):
        run(lambda rank: lock, 2)


@pytest.mark.parametrize(
    ("args", "options", "words"),
    [
        ((2, abs), {}, "Pass a function"),
        ((abs, 0), {}, "1 or more"),
        ((abs, 2), {"timeout": 0}, "positive"),
        ((abs, 2), {"backend": "glo"}, "Did you mean 'gloo'"),
        ((abs, 1000), {"backend": "nccl"}, "a GPU for each"),
    ],
)
def test_bad_arguments(args, options, words):
    with pytest.raises(fxlab.FxlabError, match=words):
        run(*args, **options)
