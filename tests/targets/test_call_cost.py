"""What a call goes through on its way to the generated code. These count calls, and time nothing."""

import sys

import pytest
import torch
import torch.nn.functional as F

import fxlab
from fxlab.graph._torch import graphs, inductor, shapes
from fxlab.graph._torch.shapes import AnySize

pytestmark = pytest.mark.slow


def gated(x):
    return F.silu(x.sin()) * x.cos()


def functions_called_by(call):
    called = []
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code))
    try:
        call()
    finally:
        sys.setprofile(None)
    return [f"{code.co_filename.rpartition('/')[2]}:{code.co_name}" for code in called]


@pytest.mark.parametrize(("target", "dynamic"), [("aten", False), ("inductor", False), ("inductor", True)])
def test_a_call_passes_dynamo_and_aotautograd_once_and_no_custom_op(target, dynamic):
    x = torch.randn(4, 8)
    lab = fxlab.explore(gated, x, target=target, dynamic=dynamic)
    for _ in range(2):
        torch.testing.assert_close(lab(x), gated(x))
    called = functions_called_by(lambda: lab(x))
    assert called.count("runtime_wrappers.py:runtime_wrapper") == called.count("eval_frame.py:compile_wrapper") == 1
    assert "output_code.py:__call__" in called and not any(name.startswith("custom_ops.py") for name in called)


def test_profilers_and_dispatch_modes_still_see_a_fused_op():
    seen, x = [], torch.randn(4, 8)

    class Watching(graphs.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    op = torch.ops.fxlab.silu_mul.default
    call = fxlab.graph.fused_ops.kernel_of(op).direct_call(op)
    with torch.no_grad():
        call(x, x)
        with torch.profiler.profile() as profile:
            call(x, x)
        with Watching():
            call(x, x)
        torch.testing.assert_close(call(x.t(), x.t()), (F.silu(x) * x).t())
    assert seen == [op] and [event.name for event in profile.events()].count("fxlab::silu_mul") == 1
    assert call(x.requires_grad_(), x).requires_grad


@pytest.mark.parametrize("dynamic", [False, True])
def test_writes_and_views_are_as_in_eager_without_the_second_wrappers(dynamic):
    def model(x, total):
        total.add_(x[0])
        y = x.sin()
        return y, y, y[1:], x[1:], total

    x, totals = torch.randn(4, 8), [torch.zeros(8), torch.zeros(8)]
    results = fxlab.explore(model, (x, totals[0]), target="inductor", dynamic=dynamic)(x, totals[0])
    torch.testing.assert_close(results, model(x, totals[1]))
    assert results[0] is results[1] and results[3]._base is x and results[4] is totals[0] and totals[0]._version
    assert graphs.storage_key(results[0]) == graphs.storage_key(results[2])


def test_a_guard_that_the_compiler_adds_is_checked_at_each_call():
    lab = fxlab.explore(lambda x: x.view(-1).sin(), torch.ones(6, 4), dynamic=True)
    captured = [graphs.value_of(node) for node in lab._compiler.capturer.graphs[0].state.module().graph.nodes]
    compiles = []

    def compile_for(fakes):
        rows, columns = fakes[-1].shape
        assert fakes[-1].stride(0) == columns == fakes[1]
        compiles.append(answer := "long" if rows > 5 else "short")
        return lambda *args: answer

    run = AnySize(captured[:3], compile_for)
    answers = [run(rows, columns, torch.ones(rows, columns)) for rows, columns in [(6, 4), (9, 3), (3, 4), (7, 7)]]
    assert (answers, compiles) == (["long", "long", "short", "long"], ["long", "short"])


@pytest.mark.parametrize(
    ("ask", "accepted"),
    [
        (lambda rows, columns: rows % 2 == 0, [(6, 4), (8, 8), (4, 9)]),
        (lambda rows, columns: rows == columns, [(6, 4), (7, 3), (4, 9)]),
        (lambda rows, columns: (rows > 5) & (rows * columns // 3 < 10), [(6, 4), (7, 3)]),
        (lambda rows, columns: int(torch.sym_max(rows, columns + 4)), [(6, 4)]),
    ],
)
def test_a_guard_accepts_the_sizes_at_which_a_question_has_its_old_answer(ask, accepted):
    lab = fxlab.explore(lambda x: x.sin(), torch.ones(6, 4), dynamic=True)
    (graph,) = lab._compiler.capturer.graphs
    fake = graphs.value_of(graph.state.module().graph.find_nodes(op="placeholder")[-1])
    with shapes.noting_assumptions(fake.fake_mode) as assumptions:
        bool(ask(*fake.shape))
    guard = graph.guard(frozenset(assumptions))
    tried = [(6, 4), (8, 8), (7, 3), (4, 9)]
    assert [size for size in tried if guard.accepts([*size, torch.ones(size)])] == accepted


def test_dynamic_sizes_compile_once_also_in_training(monkeypatch):
    compiles, compile_for_fakes = [], inductor.compile_for_fakes
    monkeypatch.setattr(inductor, "compile_for_fakes", lambda *args: compiles.append(1) or compile_for_fakes(*args))

    def model(x):
        return (x.flatten().sin() * x.shape[0]).cos()[1:].sum()

    compiled = torch.compile(model, backend=fxlab.backend(target="inductor"), dynamic=True)
    for shape in [(3, 4), (5, 2), (6, 6)]:
        x = torch.randn(shape, requires_grad=True)
        torch.testing.assert_close(torch.autograd.grad(compiled(x), x), torch.autograd.grad(model(x), x))
    assert len(compiles) == 2  # forward and backward
