"""Training and scoring."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.padded import Padded, PaddedLoop, greedy_score
from benchmarks.timing import Row, Turn, against, alternate, ratio
from heldout.batches.sets import load_data
from heldout.data.datasets import ensure_dataset
from heldout.errors import HeldoutError
from heldout.scoring.audit import audit
from heldout.scoring.prediction import predict
from heldout.store.layout import Store
from heldout.study.runs import RunSettings
from heldout.study.schema import Recording
from heldout.training.loop import train
from heldout.training.ranks import OneRank
from heldout.training.state import TrainState
from heldout.training.step import Stepper

FULL, SMALL = {"layers": 6, "width": 384, "heads": 6}, {"layers": 2, "width": 64, "heads": 4}
TESTS = {
    "SCAN": {"kind": "scan", "split": "addprim_jump"},
    "COGS": {"kind": "cogs"},
    "grid": {"kind": "grid_roles", "programs": 20_000},
}
STUDY_BATCH = {"batch_size": 256}
DEMO = {"kind": "grid_roles", "programs": 20_000, "max_steps": 3}


@dataclass(frozen=True)
class Bench:
    folder: Path
    mirror: str | None
    device: torch.device

    def stepper(self, data: dict[str, Any], model: dict[str, int], compile: bool = False, **more: Any) -> Stepper:
        run = RunSettings(**{"train": {}} | more, data=data, model=model)
        return self.stepper_of(run.model_copy(update={"data": run.data.resolved()}), compile)

    def stepper_of(self, run: RunSettings, compile: bool | None) -> Stepper:
        dataset, sets = load_data(self.folder, ensure_dataset(Store(self.folder), run.data, self.mirror).id)
        return Stepper(TrainState(run, dataset, self.device), run, sets["train"], OneRank(), compile)


def steps(loop: Stepper | PaddedLoop, each: int, device: torch.device) -> Turn:
    """A turn of that many steps. Turn -1, to warm up, is taken here."""

    def turn(number: int) -> None:
        for step in range((number + 1) * each, (number + 2) * each):
            loop.take(step)
        if device.type == "cuda":
            torch.cuda.synchronize()

    turn(-1)
    return turn


def padded_like(ours: Stepper) -> PaddedLoop:
    return PaddedLoop(Padded(ours.state.model, ours.run), ours.examples)


def training_rows(bench: Bench) -> Iterator[Row]:
    square, out = torch.randn(2048, 2048), torch.empty(2048, 2048)
    for (name, data), least in zip(TESTS.items(), (2.7, 2.5, 1.25), strict=True):
        try:
            ours = bench.stepper(data, FULL, train=STUDY_BATCH)
        except HeldoutError as error:
            print(f"{name} is left out: {error}")
            continue
        baseline, own = steps(padded_like(ours), 1, bench.device), steps(ours, 1, bench.device)
        done = [ours.state.history.flops]
        packed, padded, products = alternate(
            5,
            lambda turn, own=own, done=done, ours=ours: (own(turn), done.append(ours.state.history.flops)),
            baseline,
            lambda _: [torch.mm(square, square, out=out) for _ in range(10)],
        )
        yield Row(
            f"Training, 6 x 384, {name}", ratio(padded, packed), least, detail=f"{against(packed, padded)} a step"
        )
        useful, peak = np.diff(done) / packed, 20 * 2048**3 / np.array(products)
        detail = f"{statistics.median(useful) / 1e9:.0f} of {statistics.median(peak) / 1e9:.0f} GFLOP/s"
        yield Row(f"Useful FLOPs, {name}", ratio(useful, peak), 0.8, detail=detail, form="{:.0%}")


def demo_rows(bench: Bench) -> Iterator[Row]:
    ours = bench.stepper(DEMO, SMALL)
    baseline = steps(padded_like(ours), 20, bench.device)
    packed, padded = alternate(21, steps(ours, 20, bench.device), baseline)
    yield Row(
        "Training, the demo's 2 x 64", ratio(padded, packed), 1.3, detail=f"{against(packed, padded)} for 20 steps"
    )


def sparse_rows(bench: Bench) -> Iterator[Row]:
    fronts = {"kind": "sparse", "refine": 2}, {"kind": "table"}
    sparse, table = alternate(
        11,
        *(steps(bench.stepper(TESTS["grid"], FULL, front_end=f, train=STUDY_BATCH), 1, bench.device) for f in fronts),
    )
    yield Row(
        "A step of `sparse` with refine 2, over `table`", ratio(sparse, table), most=1.05, detail=against(sparse, table)
    )


def audit_rows(bench: Bench) -> Iterator[Row]:
    """Against training alone, which is less than a whole run."""
    for kind in ("table", "sparse"):
        ours = bench.stepper(DEMO, SMALL, front_end={"kind": kind}, train={"learning_rate": 3e-3})
        state, run, sets = ours.state, ours.run, load_data(bench.folder, ours.run.data.id)[1]
        train(state, run, sets, Recording(), lambda: None)
        (seconds,) = alternate(5, lambda _, given=(state.model, run, sets): audit(*given))
        whole = [state.history.seconds] * len(seconds)
        work = f"The leak audit, over a run of the demo's `{kind}`"
        yield Row(work, ratio(seconds, whole), most=0.02, detail=against(seconds, whole), form="{:.1%}")


def scoring_rows(bench: Bench) -> Iterator[Row]:
    ours = bench.stepper(TESTS["SCAN"], SMALL, train={"steps": 1000, "learning_rate": 3e-3})
    for step in range(1000):
        ours.take(step)
    sets, theirs = load_data(bench.folder, ours.run.data.id)[1], Padded(ours.state.model, ours.run)

    def ways(name: str) -> list[Turn]:
        chosen = np.random.default_rng(0).permutation(len(sets[name]))[:256]
        return [
            lambda _: predict(ours.state.model, ours.run, sets[name], chosen, lambda: None).score,
            lambda _: greedy_score(theirs, sets[name], chosen, cached=False),
            lambda _: greedy_score(theirs, sets[name], chosen, cached=True),
        ]

    if len(scores := {way(0) for way in ways("familiar")}) > 1:
        raise RuntimeError(f"The three ways of scoring disagree: {scores}")
    once, plain, cached = alternate(7, *ways("held_out"))
    detail = f"{against(once, plain)}; familiar score {scores.pop():.2f} all three ways"
    yield Row("Scoring 256 held-out SCAN commands, against uncached decoding", ratio(plain, once), 20, detail=detail)
    yield Row("The same, against cached decoding", ratio(cached, once), detail=against(once, cached))
