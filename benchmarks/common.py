"""What the benchmarks share: the models of the tests, and one way to report a figure against its target."""

import argparse
import sys
import time
import warnings
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch

from fxlab.measure.timing import device_name

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import zoo
from support.gpu import on_stand_in

__all__ = ["on_stand_in", "report", "run", "timed", "zoo"]


def timed(work: Callable[[], Any], clock: Callable[[], float] = time.perf_counter) -> float:
    started = clock()
    work()
    return clock() - started


def report(what: str, figure: str, target: str = "", met: bool = True) -> None:
    print(f"{what}: {figure}" + (f"  [target {target}: {'met' if met else 'MISSED'}]" if target else ""), flush=True)


def run(*parts: Callable[[torch.device], None], untimed: Collection[str] = ()) -> None:
    """Run the parts named on the command line, or all of them. The `untimed` ones may run on the stand-in GPU."""
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(by_name)}")
    parser.add_argument("--cuda", action="store_true", help="run on the GPU")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    if unknown := set(options.parts) - by_name.keys():
        parser.error(f"no part is called {min(unknown)}")
    if options.cuda and not torch.cuda.is_available():
        parser.error("--cuda needs a GPU, and torch sees none")
    if options.cuda and on_stand_in() and not set(options.parts or by_name) <= set(untimed):
        parser.error("--cuda needs a real GPU: times on the stand-in say nothing about one")
    warnings.simplefilter("ignore", FutureWarning)
    torch.set_num_threads(options.threads)
    device = torch.device("cuda" if options.cuda else "cpu")
    print(f"torch {torch.__version__} on {device_name(device)}")
    for name in options.parts or by_name:
        torch.manual_seed(0)
        by_name[name](device)
