"""`heldout plan`: what a study will cost, and what it can detect."""

import math
from dataclasses import asdict
from typing import Any

from heldout.analysis.cost import cluster_node_hours, cost_lines
from heldout.analysis.power import sensitivity
from heldout.control.pack_plan import PackPlan, Placement
from heldout.errors import count
from heldout.store.states import Survey
from heldout.study.loading import Study
from heldout.study.runs import Run
from heldout.study.sizes import estimated_parameters, scored_examples

_BYTES_PER_TOKEN = 4  # in a text file


def plan_study(
    study: Study, survey: Survey, placement: Placement, effect: float, sd: float | None = None
) -> dict[str, Any]:
    pack_plan = PackPlan(placement).with_runs(survey.decided, survey, survey.unfinished())
    spent = cluster_node_hours(cost_lines(survey.store, study))
    rounds = {
        name: {
            "node": placement.machine(study, name).name,
            "runs": sum(run.round == name for run in survey.distinct()),
            "remaining": sum(run.round == name for run in survey.remaining()),
            **_waiting(survey, pack_plan, name),
            "packs": sum(pack.round == name for pack in pack_plan.packs),
            "node_hours": sum(pack.node_hours for pack in pack_plan.packs if pack.round == name),
        }
        for name in study.round_order
    }
    return {
        "runs": len(survey.distinct()),
        "remaining": len(survey.remaining()),
        "node_hours": sum(pack.node_hours for pack in pack_plan.packs),
        "basis": pack_plan.basis() if pack_plan.packs else "nothing remains",
        "spent_node_hours": None if math.isnan(spent) else spent,
        "disk_gb": _disk_bytes(study, survey.distinct()) / 1e9,
        "rounds": rounds,
        "effect_sds": effect,
        "hypotheses": {
            name: (one := sensitivity(plan, effect, sd)) and asdict(one) for name, plan in study.plans.items()
        },
    }


def round_cost(study: Study, survey: Survey, placement: Placement, round_: str) -> str:
    runs = [run for run in survey.unfinished() if run.round == round_]
    pack_plan = PackPlan(placement).with_runs(survey.decided, survey, runs)
    hours, node = sum(pack.node_hours for pack in pack_plan.packs), placement.machine(study, round_).name
    return f"Cost of {round_}: {count(len(runs), 'run')}, about {hours:.2g} node-hours on {node} ({pack_plan.basis()})."


def _waiting(survey: Survey, pack_plan: PackPlan, round_: str) -> dict[str, float]:
    """The part of a round that waits on a choice, if any does."""
    runs = sum(run.round == round_ and bool(survey.decided.open_decisions(run)) for run in survey.distinct())
    hours = sum(pack.node_hours for pack in pack_plan.packs if pack.round == round_ and pack.decisions)
    return {"waiting": runs, "waiting_node_hours": hours} if runs else {}


def _disk_bytes(study: Study, runs: list[Run]) -> float:
    sizes = [test.size() for test in {run.data_id: run.settings.data for run in runs}.values()]
    data = sum((size.train + size.scored) * size.tokens for size in sizes)
    answers = sum(
        scored_examples(r.settings) * r.settings.data.size().answer_tokens * (1 + len(r.measures)) for r in runs
    )
    weights = sum(4 * estimated_parameters(run.settings) for run in runs) * study.settings.record.keep_weights
    return (data + answers) * _BYTES_PER_TOKEN + weights
