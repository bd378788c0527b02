"""What `heldout plan` says."""

from typing import Any

from heldout.errors import count
from heldout.study.loading import Study


def describe(study: Study, plan: dict[str, Any]) -> str:
    spent = "unknown" if plan["spent_node_hours"] is None else f"{plan['spent_node_hours']:.2f}"
    lines = [f"{study.name}: {plan['remaining']} of {plan['runs']} runs remain"]
    for name, one in plan["rounds"].items():
        packs = count(one["packs"], "pack")
        lines.append(
            f"  {name}: {one['remaining']} of {one['runs']} on {one['node']}, {packs}, "
            f"{one['node_hours']:.2f} node-hours"
        )
        if "waiting" in one:
            lines.append(f"    of which {one['waiting']} wait on a choice, {one['waiting_node_hours']:.2f} node-hours")
    lines.append(f"To come: about {plan['node_hours']:.2f} node-hours ({plan['basis']}). Spent: {spent}.")
    lines.append(f"Disk: about {plan['disk_gb']:.3g} GB when finished, and 6 times its weights for each running run.")
    for name, one in plan["hypotheses"].items():
        lines += ["", f"{name}:", *(f"  {line}" for line in _sensitivity(study, name, one, plan["effect_sds"]))]
    if any(plan["hypotheses"].values()):
        lines += [
            "",
            "Rates assume normal scores and independent tests, and leave out familiar checks. min_effect needs --sd.",
        ]
    return "\n".join(lines)


def _sensitivity(study: Study, name: str, one: dict[str, Any] | None, effect: float) -> list[str]:
    if one is None:
        if study.plans[name].rule.reaches is not None:
            return ["A reference line has no error rate."]
        if min(len(side.cells) for c in study.plans[name].comparisons for side in c.samples()) > 1:
            return ["Its rule states no error rates."]
        return ["One seed has no spread: it will be inconclusive."]
    pairs = " of a run's own difference" if study.plans[name].comparisons[0].is_paired else ""
    two_modes = one["false_positive_rate_two_modes"]
    split = "" if two_modes is None else f" ({two_modes:.1%} if seeds land high or low)"
    needed = one["seeds_needed"] or "no number is enough under this rule"
    if one["seeds_needed_permutation"] != one["seeds_needed"]:
        needed = f"{needed}; {one['seeds_needed_permutation'] or 'over 10,000'} with rule: permutation"
    return [
        f"With {one['seeds']} seeds, a false positive: {one['false_positive_rate']:.2%} a comparison{split}, "
        f"{one['false_positive_rate_overall']:.2%} for the hypothesis",
        f"Power at {effect:.3g} standard deviations{pairs}: {one['power']:.0%} a comparison, "
        f"{one['power_overall']:.0%} for the hypothesis",
        f"Seeds for 80% power a comparison: {needed}",
    ]
