"""How long work will take: from its FLOPs, scaled by finished runs on the same kind of node."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, replace

from heldout.specs.measures import Measure
from heldout.store.results import Result
from heldout.study.runs import RunSettings
from heldout.study.site import Device
from heldout.study.sizes import estimated_scoring_flops, estimated_training_flops

# Assumptions, used only until runs have finished.
_CPU_FLOPS_PER_THREAD = 50e9
_FLOAT32_SLOWDOWN = 5  # on a GPU, against bfloat16
_SECONDS_PER_LAYER = {"cpu": 0.001, "cuda": 0.002}  # a step's fixed cost, however small the batch
_SECONDS_PER_RUN = 1.0


@dataclass(frozen=True)
class Speed:
    device: Device
    tflops: float
    runs_per_gpu: int = 1
    scale: float = 1.0
    measured_runs: int = 0

    def training(self, run: RunSettings) -> float:
        if stated := run.learner.seconds():
            return stated
        layers = run.model.layers + (run.passes - 1) * run.body_layers + 1
        fixed = run.train.steps * run.train.micro_batches * layers * _SECONDS_PER_LAYER[self.device]
        return self.scale * (fixed + estimated_training_flops(run) / self._rate(run) / run.train.gpus)

    def scoring(self, run: RunSettings, measure: Measure | None = None) -> float:
        if run.learner.seconds():
            return _SECONDS_PER_RUN
        return _SECONDS_PER_RUN + self.scale * estimated_scoring_flops(run, measure) / self._rate(run)

    def _rate(self, run: RunSettings) -> float:
        if self.device == "cpu":
            return _CPU_FLOPS_PER_THREAD * run.train.threads
        slowdown = _FLOAT32_SLOWDOWN if run.train.precision == "float32" else 1
        return self.tflops * 1e12 / slowdown / self.runs_per_gpu

    def calibrated(self, node: str, finished: Iterable[tuple[RunSettings, Result]]) -> "Speed":
        ratios = [
            result.train_seconds / self.training(run)
            for run, result in finished
            if result.outcome == "finished"
            and not run.learner.seconds()
            and (result.provenance[-1].node, result.provenance[-1].device) == (node, self.device)
        ]
        if not ratios:
            return self
        return replace(self, scale=statistics.median(ratios), measured_runs=len(ratios))
