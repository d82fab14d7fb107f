"""Runs a case at the base size and the large size, and computes the growth of its cost."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import msgspec

from benchmarks.sweep.trial import Case, Cost, Trial
from benchmarks.workspaces import Workspace, open_workspace

SIZE_FACTOR = 10
GROWTH_LIMIT = 12
DEFAULT_RUNS = 3


class Row(msgspec.Struct):
    """The result of one step of a case. Each tuple holds the values at the base size and at the large size."""

    case: str
    step: str
    unit: str
    sizes: tuple[int, int]
    seconds: tuple[float, float]
    cpu: tuple[float, float]
    growth: float
    flagged: bool


@dataclass(frozen=True)
class CaseRunner:
    """Runs cases in `workspace`, with sizes multiplied by `scale`. `by_cpu` computes growth from CPU time."""

    workspace: Workspace
    runs: int = DEFAULT_RUNS
    scale: float = 1.0
    by_cpu: bool = False

    def measure(self, case: Case) -> list[Row]:
        """Run `case` at both sizes and return one row per step."""
        size = max(1, round(case.size * self.scale))
        base_costs = self._measure_best_costs(case, size, lambda _: False)

        def is_within_limit(best_costs: Mapping[str, Cost]) -> bool:
            return all(
                self._compute_growth(base_costs[step], cost) <= GROWTH_LIMIT for step, cost in best_costs.items()
            )

        # Further runs could only lower a cost, so the large size is repeated only while a step is over the limit.
        large_costs = self._measure_best_costs(case, size * SIZE_FACTOR, is_within_limit)
        rows = []
        for step, cost in base_costs.items():
            seconds, cpu = zip(cost, large_costs[step], strict=True)
            growth = self._compute_growth(cost, large_costs[step])
            rows.append(
                Row(case.name, step, case.unit, (size, size * SIZE_FACTOR), seconds, cpu, growth, growth > GROWTH_LIMIT)
            )
        return rows

    def _measure_best_costs(
        self, case: Case, size: int, can_stop: Callable[[Mapping[str, Cost]], bool]
    ) -> dict[str, Cost]:
        with open_workspace(self.workspace.directory) as workspace:
            trial = Trial(workspace, self.workspace, size, self.runs, can_stop)
            case.measure(trial)
        return trial.best_costs

    def _compute_growth(self, base_cost: Cost, large_cost: Cost) -> float:
        return large_cost.cpu / base_cost.cpu if self.by_cpu else large_cost.seconds / base_cost.seconds
