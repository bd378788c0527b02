"""Score a trained model, as it is or as a measure asks. The result is the content of predictions.json."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from heldout.models.front_ends.reader import ReaderFrontEnd
from heldout.models.transformer import Transformer, device_of
from heldout.store.layout import Store
from heldout.study.flops import CONVERGENCE_TOKENS
from heldout.study.measures import Measure
from heldout.study.runs import RunSettings
from heldout.study.text import Text
from heldout.tasks.datasets import DataSet, read_questions
from heldout.tasks.examples import SCORED_SETS, random_stream
from heldout.tasks.text import tokenizer_of
from heldout.training.likelihood import likelihoods
from heldout.training.passes import AdaptiveExit, convergence, loop_of
from heldout.training.prediction import Sets, precision, predict
from heldout.training.state import TrainState
from heldout.training.stored import require_dataset

Predicted = tuple[dict[str, Any], dict[str, float]]  # with the parts' statistics


@dataclass(frozen=True)
class Scorer:
    store: Store
    run: RunSettings
    dataset: DataSet
    sets: Sets
    between: Callable[[], None]

    def whole_sets(self, model: nn.Module) -> Predicted:
        content, statistics, words = {}, dict[str, float](), self.dataset.vocabulary
        for name in SCORED_SETS:
            if isinstance(model, AdaptiveExit):
                model.passes = model.tokens = 0  # the held-out set's are the ones kept
            made = predict(model, self.run, self.sets[name], np.arange(len(self.sets[name])), self.between)
            content[name] = [" ".join([words[i] for i in answer]) for answer in made.answers] if words else made.answers
            statistics = statistics or made.statistics
        return content, statistics

    def all_checkpoints(self, state: TrainState) -> Predicted:
        """The last, and the best ones if the run kept any."""
        (content, statistics), chosen = self.whole_sets(state.model), {}
        for choice, (step, _) in state.history.best.items():
            (model := copy.deepcopy(state.model)).load_state_dict(state.best[choice])
            chosen[choice] = self.whole_sets(model)[0] | {"step": step}
        return content | ({"chosen": chosen} if chosen else {}), statistics

    def measure(self, model: nn.Module, measure: Measure) -> Predicted:
        assert isinstance(model, Transformer)
        if measure.refine is not None:
            assert isinstance(model.front_end, ReaderFrontEnd)
            model.front_end.refine = measure.refine
        if measure.passes:
            loop_of(model).passes = measure.passes
        if measure.convergence:
            return {"metrics": self._convergence(model, measure.convergence)}, {}
        if measure.zero_shot:
            assert isinstance(self.run.data, Text)
            questions = read_questions(self.store, require_dataset(self.store, measure.zero_shot.id))
            with precision(self.run, device_of(model)):
                rows = likelihoods(model, tokenizer_of(self.store, self.run.data), questions, self.between)
            return {"rows": [row.model_dump() for row in rows]}, {}
        if measure.exit_below:
            content, statistics = self.whole_sets(exiting := AdaptiveExit(model, measure.exit_below))
            return content | {"metrics": {"mean_passes": exiting.passes / exiting.tokens}}, statistics
        return self.whole_sets(model)

    def _convergence(self, trained: Transformer, passes: int) -> dict[str, float]:
        examples, device = self.sets["held_out"], device_of(trained)
        order = random_stream(0).permutation(len(examples))
        sample = order[
            : max(1, int(np.searchsorted(np.cumsum(examples.answer_lengths[order]), CONVERGENCE_TOKENS, "right")))
        ]
        batches = [examples.batch(chunk, device) for chunk in examples.in_chunks(sample)]
        found: dict[str, float] = {}
        untrained = Transformer(self.run, self.dataset.vocabulary_size, self.dataset.longest).to(device)
        for prefix, model in (("", trained), ("untrained_", untrained)):
            loop_of(model).passes = passes
            found |= {prefix + k: v for k, v in convergence(model, batches, self.run.passes, self.between).items()}
        return found
