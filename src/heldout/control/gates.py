"""Rounds that are run only if an earlier round's hypothesis is supported."""

from heldout.analysis.evaluation import Evaluator
from heldout.errors import some
from heldout.store.choices import read_choices
from heldout.store.layout import Store
from heldout.store.states import Survey
from heldout.study.loading import Study


def gates(store: Store, study: Study, mirror: str | None) -> tuple[dict[str, str], dict[str, str]]:
    """The rounds that must wait for a verdict, and those that it has ruled out, each with what to tell the user."""
    waiting: dict[str, str] = {}
    closed: dict[str, str] = {}
    gated = {name: round_.only_if for name, round_ in study.settings.rounds.items() if round_.only_if}
    names = {name for hypotheses in gated.values() for name in hypotheses}
    choices = read_choices(store, study.name)
    runs = {name: study.plans[name].chosen(choices).run_ids() for name in names}
    ready = {name for name in names if all(store.result(run).exists() for run in runs[name])}
    outcomes = dict.fromkeys(names, "incomplete")
    if ready:
        from heldout.analysis.study import Analysis  # not on the path of a dry run with nothing to judge

        outcomes |= Analysis(
            study, Survey(store, study.name, study.runs, {}), Evaluator(store, mirror)
        ).registered_outcomes(ready)
    for name in study.round_order:
        found = {outcomes[one] for one in gated.get(name, ())}
        anyway = f"rounds={name} runs it regardless."
        if study.rounds_before(name) & closed.keys():
            closed[name] = f"Round {name} is left out, since it comes after one that is. {anyway}"
        elif study.rounds_before(name) & waiting.keys():
            waiting[name] = f"Round {name} comes after one that waits for a verdict. {anyway}"
        elif "incomplete" in found and "supported" not in found:
            waiting[name] = f"Round {name} waits for the verdict on {some(gated[name])}. {anyway}"
        elif found and "supported" not in found:
            closed[name] = f"Round {name} is left out: none of {some(gated[name])} is supported as registered. {anyway}"
    return waiting, closed
