"""Overruling the scheduler for one pair of kernels: is the result right, and is it faster?"""

from collections.abc import Sequence
from typing import NamedTuple

from fxlab.errors import RunError, UsageError, WrongTypeError, unknown_name
from fxlab.graph._torch.scheduler.experiments import forcing_fusion
from fxlab.measure import timing
from fxlab.measure.base import Setup
from fxlab.measure.benchmark import effect_of, measure_variants, ratio_columns, require_budget
from fxlab.measure.profile import require_schedules
from fxlab.measure.results import Result
from fxlab.progress import report
from fxlab.trace.kernels import Schedule, with_names
from fxlab.trace.records import Cell

_COLUMNS = ("variant", "kernels", "median_ms", "speedup", "speedup_low", "speedup_high", "max_abs_error", "correct")


class _Place(NamedTuple):
    name: str
    schedule: Schedule
    number: int


def forced_fusion(setup: Setup, first: str, second: str, seconds: float) -> Result:
    require_budget(seconds)
    with setup.sandbox() as sandbox:
        schedules = require_schedules(setup, sandbox)
        one, other = sorted((_place(name, schedules) for name in (first, second)), key=lambda place: place.number)
        _require_forceable(one, other)
        operations = [place.schedule.kernels[place.number].operations for place in (one, other)]
        report(f"Compiling again, with {one.name} and {other.name} as one")
        with forcing_fusion(one.schedule.digest, *operations):
            compiler = setup.compiler.on(setup.workload, setup.settings)
            forced = compiler.compile(setup.settings).schedules(sandbox)
    kernels = (kernel for schedule in forced if schedule.graph == one.schedule.graph for kernel in schedule.kernels)
    if not any({*operations[0], *operations[1]} <= set(kernel.operations) for kernel in kernels):
        raise RunError(f"Inductor does not join {one.name} and {other.name}, even without its rules of thumb.")
    compilers = {"apart": setup.compiler, "fused": compiler}
    runners = {name: each.compile(setup.settings) for name, each in compilers.items()}
    measured, times = measure_variants(setup, setup.workload, runners, seconds, with_eager=False)
    counts = {name: sum(len(s.kernels) for s in side) for name, side in (("apart", schedules), ("fused", forced))}
    ratios = {name: timing.speedup(times["apart"], times[name]) for name in measured}
    rows: list[dict[str, Cell]] = [
        {**row, **ratio_columns(ratios[name]), "variant": name, "kernels": counts[name]}
        for name, row in measured.items()
    ]
    verdict = "WRONG OUTPUTS" if measured["fused"]["correct"] is False else effect_of(ratios["fused"])
    notes = [f"{one.name} and {other.name} as one kernel: {verdict}. The times are those of the whole call."]
    return Result(setup.measurement("forced_fusion", _COLUMNS, rows, notes), schedules=tuple(schedules))


def _place(name: str, schedules: Sequence[Schedule]) -> _Place:
    if not isinstance(name, str):
        raise WrongTypeError(f"A kernel is named as in trace.kernels(), such as 'k3', and not by {name!r}.")
    named = with_names(schedules)
    places = [_Place(name, schedule, number) for schedule, names in named for number, name in enumerate(names)]
    for place in places:
        if name in (place.name, place.name.partition(" ")[0]):
            return place
    raise unknown_name("kernel", name, [place.name for place in places])


def _require_forceable(one: _Place, other: _Place) -> None:
    boundaries = one.schedule.boundaries if one.schedule is other.schedule else ()
    boundary = next((b for b in boundaries if (b.first, b.second) == (one.number, other.number)), None)
    if boundary is None:
        raise UsageError(f"There is no boundary between {one.name} and {other.name}. See trace.boundaries().")
    if not boundary.can_force:
        raise UsageError(
            f"More than a rule of thumb keeps {one.name} and {other.name} apart ({boundary.cause}). "
            f"{boundary.reason} Choose a boundary whose can_force is True."
        )
