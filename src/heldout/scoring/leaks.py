"""Whether a model's answers depend on later tokens, or on other examples.

One difference proves nothing: rounding, a router's near tie and chance all make them. But they make them in any
direction, and a leak makes the same one each time. So a probe that moves the logits is repeated with other random
numbers and slightly other weights, and accuses only if they keep moving the same way.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from heldout.batches.packed import Batch
from heldout.models.transformer import device_of
from heldout.models.user_module import seeded_everywhere
from heldout.scoring.prediction import precision
from heldout.scoring.probes import Probe, Probes
from heldout.store.results import Leak
from heldout.study.runs import RunSettings

_RESHAPED_TOLERANCE, _BFLOAT16_TOLERANCE = 0.02, 0.05
_JITTER = 3e-3  # of each weight: enough to round anew in bfloat16, and to undo a near tie
# A bet that the next move agrees with those before. At even chances it pays, on average, what was staked.
# So by Ville's inequality, moves in no fixed direction reach these odds once in as many probes.
_STAKE, _ODDS, _GIVE_UP = 0.8, 1e8, 1e-2
_MOST_TRIALS, _QUIET_TRIALS = 200, 8


@dataclass(frozen=True)
class Effort:
    tolerance: float  # of the top logit's size, or of 1 if that is less
    rounds: int  # of each probe of the whole batch
    examples: int  # that are also read alone


class LeakTest:
    """Tests the model in the mode, and under the autocast, that it is called in."""

    def __init__(self, model: nn.Module, effort: Effort) -> None:
        self.model, self.effort = model, effort
        self.draws = 0  # each pair of readings has its own random numbers

    @torch.no_grad()
    def on_changed_tokens(self, batch: Batch) -> list[Leak]:
        """All of these batches have the shape of the one given."""
        probes, rounds = Probes(batch), self.effort.rounds
        later = self._any(probes.later_tokens(rounds))
        if not self._any(probes.other_examples(max(2, rounds // 2))):
            return ["later tokens"] if later else []
        # The later tokens that mattered may have been another example's.
        later = later and any(self._any(one.later_tokens(rounds)) for one in probes.apart(8))
        return ["later tokens", "other examples"] if later else ["other examples"]

    @torch.no_grad()
    def on_decoding(self, batch: Batch) -> list[Leak]:
        """These also find what a layout gives away, such as where an answer ends."""
        probes, most = Probes(batch), self.effort.examples
        found: dict[Leak, bool] = {
            "later tokens": self._any(probes.decoding(most)),
            "other examples": self._any(probes.each_alone(most)),
        }
        return [leak for leak, is_found in found.items() if is_found]

    def _any(self, probes: Iterable[Probe]) -> bool:
        return any((move := self._move(probe, 0)) is not None and self._recurs(probe, move) for probe in probes)

    def _move(self, probe: Probe, trial: int) -> Tensor | None:
        """How the logits differ, as a unit vector; None if they are within the tolerance."""

        def logits(batch: Batch) -> Tensor:
            with seeded_everywhere(self.draws, "probe"):
                given: Tensor = self.model(batch.tokens, batch.layout(), batch.answers)[0]
            return given.float()

        self.draws += 1
        turn = -1 if trial % 2 else 1  # a model that changes with every call then moves each way in turn
        one, other = [side() for side in probe.sides(logits)[::turn]][::turn]
        move = (other - one).nan_to_num(0, 0, 0)
        tolerance = max(self.effort.tolerance, _RESHAPED_TOLERANCE if probe.reshapes else 0)
        is_moved = (move.abs().amax(-1) > tolerance * one.amax(-1).abs().clamp(min=1)).any()
        return move / move.norm() if is_moved else None

    def _recurs(self, probe: Probe, direction: Tensor) -> bool:
        odds, quiet = 1.0, 0
        with _jittering(self.model) as jitter:
            for trial in range(1, _MOST_TRIALS + 1):
                jitter(trial)
                if (move := self._move(probe, trial)) is None:
                    quiet += 1
                else:
                    odds *= 1 + _STAKE * float((move * direction).sum().sign())
                    direction = direction + move
                if not _GIVE_UP < odds < _ODDS or quiet == trial == _QUIET_TRIALS:
                    break
        return odds >= _ODDS


@contextmanager
def leak_test(model: nn.Module, run: RunSettings | None, batch: Batch, effort: Effort) -> Iterator[LeakTest]:
    """In float32, where rounding hides least, unless the model runs only under its run's autocast."""
    if run is None or run.train.precision == "float32" or _runs_on(model, batch):
        yield LeakTest(model, effort)
    else:
        with precision(run, device_of(model)):
            yield LeakTest(model, replace(effort, tolerance=_BFLOAT16_TOLERANCE))


@torch.no_grad()
def _runs_on(model: nn.Module, batch: Batch) -> bool:
    try:
        model(batch.tokens, batch.layout(), batch.answers)
    except Exception:
        return False
    return True


@contextmanager
def _jittering(model: nn.Module) -> Iterator[Callable[[int], None]]:
    saved = [(value, value.clone()) for value in model.parameters() if value.is_floating_point()]

    def jitter(trial: int) -> None:
        with seeded_everywhere(trial, "jitter"):
            for value, kept in saved:
                value.copy_(kept * (1 + _JITTER * torch.randn_like(kept)))
        torch.clear_autocast_cache()

    try:
        yield jitter
    finally:
        for value, kept in saved:
            value.copy_(kept)
        torch.clear_autocast_cache()
