"""Each arm's parameters and training FLOPs, before any training and without torch."""

from collections.abc import Iterable
from functools import cache

from heldout.control.module_tests import own_parameters
from heldout.data.shapes import DataShape, data_shape
from heldout.report.arm_sizes import ArmSize, size_lines
from heldout.specs.flops import Load, exact_parameters, stated_parameters, training_flops
from heldout.store.layout import Store
from heldout.study.loading import Study
from heldout.study.matching import value_of
from heldout.study.runs import Run, RunSettings


def arm_sizes(study: Study, store: Store, runs: Iterable[Run], may_make: bool) -> list[str]:
    distinct = {(one.place, one.arm, one.recipe): one for one in study.possible(runs) if not one.is_trial}.values()
    shape_of = cache(lambda data: data_shape(store, data, may_make))
    return size_lines([_size(study, run, shape_of(study.tests[run.place])) for run in distinct])


def _size(study: Study, run: Run, shape: DataShape | None) -> ArmSize:
    settings, train = run.settings, run.settings.train
    if not (settings.learner.has_model and settings.learner.has_blocks):
        return ArmSize(run.arm, run.place, None, None)
    is_estimate, shape = shape is None, shape or _estimated(settings)
    parameters, own = _parameters(settings, shape)
    load = Load(shape.vocabulary, shape.tokens, shape.answers, shape.tokens * (shape.tokens + 1) / 2)
    examples = train.batch_tokens / shape.answers if train.batch_tokens else train.batch_size
    model = settings.model
    runs_of_a_layer = 1 + settings.body_layers * max(0, settings.passes - 1) / model.layers
    flops = train.steps * examples * (training_flops(settings, load) + 6 * (own or 0) * shape.tokens * runs_of_a_layer)
    code = "" if exact_parameters(settings, 1, 1) else "left out" if own is None else "counted"
    is_estimate |= code == "counted" and settings.front_end.is_own_code()
    matching = ""
    if (match := study.settings.arms[run.arm].match) and (other := study.matched.get((run.arm, run.recipe))):
        target, others = _parameters(other, shape)
        gap = "matches" if None in (own, others) else f"is {parameters / target - 1:+.2%} from"
        matching = f"{match.by} = {value_of(settings, match.by)} {gap} {match.arm}"
    return ArmSize(run.arm, run.place, parameters, flops, is_estimate, code, matching)


def _parameters(settings: RunSettings, shape: DataShape) -> tuple[int, int | None]:
    """All that are known, and of them those that no formula gives."""
    stated = stated_parameters(settings, shape.vocabulary, shape.longest)
    own = 0 if exact_parameters(settings, 1, 1) else own_parameters(settings)
    return stated + (own or 0), own


def _estimated(settings: RunSettings) -> DataShape:
    size = settings.data.size()
    return DataShape(size.vocabulary, int(size.tokens), 0, 0, size.tokens, size.answer_tokens)
