"""Verdicts in plain words, for the page and the terminal alike."""

from heldout.analysis.contrasts import Contrast, Seeds
from heldout.analysis.study_verdicts import RegisteredVerdict
from heldout.analysis.verdicts import Verdict
from heldout.errors import some

FLAGS = {
    "unreadable": "the baseline missed its floor on the familiar set, so the test gives no verdict",
    "ceiling": "both sides score at least 0.98, so there is no room for a difference",
    "diverged run": "a run's loss stopped being finite; it scores 0, and has no perplexity to judge",
    "collapsed kit": "a run used under a quarter of its parts, or their perplexity was under 8",
    "seeds in two groups": "an arm's seeds land either high or low, so its mean says little",
    "capped": "scored on a sample of each set",
    "chosen on held-out": "the checkpoint did best on held-out examples; a built-in model's score leaves those out",
    "chosen on familiar": "the checkpoint did best on the familiar set",
    "approximate data": "the training data approximates a set that was never published",
    "mixed hardware": "the runs were made on more than one kind of processor",
    "mixed source": "the model or training code differed between the runs",
    "too little power": "these seeds can neither show the registered effect nor rule it out",
}


def number(value: float | None, form: str = ".3f", small: bool = False) -> str:
    """A value too small for the decimals asked for keeps two digits."""
    is_tiny = value and abs(value) < 0.0005 and form.endswith("3f")
    return "" if value is None else format(value, form.replace(".3f", ".1e") if is_tiny and small else form)


def mean_and_seeds(mean: float | None, values: list[float], planned: int) -> str:
    listed = ", ".join([*(f"{value:.2f}" for value in values), *["?"] * (planned - len(values))])
    return f"{'?' if mean is None else format(mean, '.3f')} ({listed})"


def seeds(side: Seeds | None) -> str:
    if side and side.mean is not None and 0 < max(map(abs, side.values.values())) < 0.005:
        return f"{side.mean:.2g} ({', '.join(f'{value:.1g}' for value in side.values.values())})"
    return mean_and_seeds(side.mean, list(side.values.values()), side.planned) if side else ""


def claim(verdict: Verdict) -> str:
    """What the hypothesis says."""
    rule, tests = verdict.rule, list(verdict.tests)
    first = verdict.tests[tests[0]]
    arm = f"one of {len(first.arms)} arms" if first.arms else first.arm.label
    where = tests[0] if len(tests) == 1 else f"at least {verdict.wins_needed} of {len(tests)} tests"
    named = {"held_out": "", "familiar": " in familiar score"}.get(rule.score, f" in {rule.score}")
    score = named + " (lower is better)" * rule.lower_is_better
    if first.against is None:
        return f"{arm} reaches {rule.reaches:g}{score} on {where}"
    terms = [rule.test.words()]
    if rule.min_effect:
        terms.append(f"by at least {rule.min_effect:g}")
    if rule.familiar_within is not None:
        terms.append(f"with familiar scores within {rule.familiar_within:g}")
    return f"{arm} beats {first.against.label}{score} on {where}, {' and '.join(terms)}"


def finding(verdict: Verdict) -> str:
    leads = dict.fromkeys(test for test, one in verdict.contrasts() if one.lead)
    lead = f" With under five seeds, the win on {some(leads)} is only a lead." if leads else ""
    return f"{verdict.reason}.{lead}"


def standing(judged: RegisteredVerdict) -> str:
    entry = judged.registration
    if entry.status == "exploratory":
        return f"Exploratory: {entry.why}."
    commit = f", commit {entry.commit[:10]}" if entry.commit else ""
    recorded = f"Registered {entry.time} (hash {(entry.hash or '')[:10]}{commit})"
    if entry.status == "registered":
        return f"{recorded}, {entry.why}." + " It was changed, and changed back." * bool(entry.amended_at)
    when = f" {', '.join(entry.amended_at)}" if entry.amended_at else ""
    original = f" As registered: {entry.original.outcome}, {entry.original.reason}." if entry.original else ""
    return f"{recorded}, then {entry.status}{when}: {entry.why}.{original}"


def result(one: Contrast) -> str:
    if not one.complete:
        return "incomplete"
    return "no verdict" if one.win is None else "lead" if one.lead else "win" if one.win else "no win"
