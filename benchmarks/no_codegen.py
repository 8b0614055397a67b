"""What `record(codegen=False)` saves: a first recording, in a new process with empty caches, with and without code."""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from common import report, run

_PAIRS = 3
_RECORDING = """
import sys, time, torch, fxlab
from support import zoo

torch.set_num_threads(1)
model, inputs = zoo.llama(2)
started = time.perf_counter()
with fxlab.record(codegen=sys.argv[1] == "True") as trace, torch.no_grad():
    logits = torch.compile(model)(**inputs).logits
print(time.perf_counter() - started, [(step.name, len(step.rewrites)) for step in trace.steps])
torch.testing.assert_close(logits, model(**inputs).logits, atol=1e-4, rtol=1e-4)
"""


def _recorded(codegen: bool) -> tuple[float, str]:
    """The seconds, and the steps with their rewrites."""
    with tempfile.TemporaryDirectory() as cache:
        tests = str(Path(__file__).parents[1] / "tests")
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache, "PYTHONPATH": tests}
        printed = subprocess.check_output([sys.executable, "-c", _RECORDING, str(codegen)], env=environment, text=True)
    seconds, _, steps = printed.partition(" ")
    return float(seconds), steps


def first_recording(_: torch.device) -> None:
    pairs = [(_recorded(True), _recorded(False)) for _ in range(_PAIRS)]
    assert all(whole[1] == without[1] for whole, without in pairs), "the passes differ"
    whole, without = (statistics.median(pair[side][0] for pair in pairs) for side in (0, 1))
    figure = f"{whole:.1f} s with code, {without:.1f} s without: {whole / without:.1f}× faster"
    report("Llama-2, first recording", figure, "3×", whole >= 3 * without)


if __name__ == "__main__":
    run(first_recording)
