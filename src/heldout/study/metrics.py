"""Find a metric among those that the kinds of task and of measure declare."""

from heldout.specs.measures import Measure
from heldout.specs.metrics import CHECKED, Metric, declared
from heldout.tasks.base import Task


def task_metrics() -> dict[str, Metric]:
    """All that some kind of test gives."""
    found = {name: given for kind in Task.known().values() for name, given in kind.scores.items()}
    return declared(found) | {given.name: given for given in CHECKED}


def all_metrics() -> dict[str, Metric]:
    """All that a hypothesis may name."""
    found = {name: given for kind in Measure.known().values() for name, given in kind.scores.items()}
    return task_metrics() | declared(found)


def metric(name: str) -> Metric:
    """One that no kind declares, such as a standard error, is a plain number."""
    return all_metrics().get(name) or Metric(name, unit="")


def metrics_of(task: Task) -> list[Metric]:
    """Those that this test gives."""
    found = {given.name: given for given in CHECKED}
    found |= {name: given for name, given in declared(task.scores).items() if name not in found}
    return [given for given in found.values() if task.has_labels or not given.of_labels]
