"""Choose the report class of a target."""

import functools

from uqbench.reporting.base_report import TargetReport
from uqbench.reporting.multiclass_report import MulticlassReport
from uqbench.reporting.multilabel_report import MultilabelReport
from uqbench.results.stored_run import StoredRun
from uqbench.targets.base import Target
from uqbench.targets.multiclass import MulticlassTarget
from uqbench.targets.multilabel import MultilabelTarget


@functools.singledispatch
def make_target_report(target: Target, run: StoredRun) -> TargetReport:
    """Return the target-specific parts of the report of `run`."""
    return TargetReport(run)


make_target_report.register(MulticlassTarget, lambda target, run: MulticlassReport(run))
make_target_report.register(MultilabelTarget, lambda target, run: MultilabelReport(run))
