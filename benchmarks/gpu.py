"""`python -m benchmarks.gpu`: throughput, share of the card's peak, and the node-hours that a study would take."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.timing import ROOT, alternate, ratio
from benchmarks.training import Bench, padded_like, steps
from heldout.errors import HeldoutError, explained
from heldout.study.loading import Study, load_study
from heldout.study.runs import Run
from heldout.study.sizes import estimated_scoring_flops, estimated_training_flops
from heldout.worker.provenance import hardware
from heldout.worker.runtime import prepare_process, prepare_run

_TURNS, _STEPS_A_TURN, _GPUS_A_NODE = 5, 30, 4


@dataclass(frozen=True)
class Timed:
    run: Run
    step_seconds: float
    step_flops: float
    start_seconds: float  # mostly compiling
    over_eager: float
    over_padded: float | None
    warnings: tuple[str, ...]


def peak_rate(device: torch.device) -> float:
    """FLOPs a second in large matrix products, in bfloat16 on a GPU."""
    size, kind = (8192, torch.bfloat16) if device.type == "cuda" else (512, torch.float32)
    square = torch.randn(size, size, dtype=kind, device=device)
    (seconds,) = alternate(5, lambda _: [square @ square for _ in range(10)][-1][0, 0].item())
    return 20 * size**3 / min(seconds)


def timings(bench: Bench, study: Study) -> Iterator[Timed]:
    """The study's first arm on each kind of test, and its first refined arm once."""
    chosen = {run.settings.data.kind: run for run in reversed(study.runs) if run.arm == study.runs[0].arm}
    refined = [run for run in study.runs if run.settings.as_trained()["refine"]]
    for run in [*reversed(chosen.values()), *refined[:1]]:
        try:
            eager = bench.stepper_of(run.settings, compile=False)
        except HeldoutError as error:
            print(f"{run.test} is left out: {error}")
            continue
        began = time.perf_counter()
        ours = bench.stepper_of(run.settings, compile=None)
        start = time.perf_counter() - began
        is_plain = run.settings.front_end.kind == "table" and run.settings.model.positions == "learned"
        loops = [ours, eager, *([padded_like(eager)] if is_plain else [])]
        own, eagerly, *padded = alternate(_TURNS, *(steps(loop, _STEPS_A_TURN, bench.device) for loop in loops))
        history = ours.state.history
        yield Timed(
            *(run, statistics.median(own) / _STEPS_A_TURN, history.flops / history.step, start),
            *(ratio(eagerly, own), ratio(padded[0], own) if padded else None, history.warnings),
        )


def projected_node_hours(study: Study, timed: list[Timed]) -> float:
    """Each run at the pace of the timed one most like it, scaled by FLOPs; each family starts up once."""
    seconds, started = 0.0, set()
    for run in {run.id: run for run in study.runs}.values():
        own = run.settings
        like = max(timed, key=lambda one: (one.run.settings.data.kind == own.data.kind, one.run.arm == run.arm))
        rate = estimated_training_flops(like.run.settings) / like.run.settings.train.steps / like.step_seconds
        scoring = sum(estimated_scoring_flops(own, measure) for measure in run.works().values())
        seconds += (estimated_training_flops(own) + scoring * like.over_eager) / rate
        seconds += like.start_seconds * ((run.round, run.recipe) not in started)
        started.add((run.round, run.recipe))
    return seconds / 3600 / _GPUS_A_NODE


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--study", default=ROOT / "config/studies/front-ends.yaml")
    parser.add_argument("--mirror", help="a folder with COGS's files, which are otherwise downloaded")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    given = parser.parse_args()
    prepare_process()
    if given.device == "cuda" and not torch.cuda.is_available():
        raise HeldoutError(f"torch {torch.__version__} sees no GPU here. Run this on a GPU node, with a CUDA build.")
    study, device, timed = load_study(given.study), torch.device(given.device), []
    prepare_run(study.runs[0].settings.train)
    peak = peak_rate(device)
    print(f"{hardware(device)}, torch {torch.__version__}; its measured peak is {peak / 1e12:.3g} TFLOP/s\n")
    print("| Test, arm | Examples a second | Share of peak | Over eager | Over the padded loop | Start-up |")
    print("|---" * 6 + "|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for one in timings(Bench(Path(folder), given.mirror, device), study):
            timed.append(one)
            print(
                f"| {one.run.test}, {one.run.arm} | {one.run.settings.train.batch_size / one.step_seconds:,.0f} "
                f"| {one.step_flops / one.step_seconds / peak:.0%} | {one.over_eager:.2f} x "
                f"| {f'{one.over_padded:.2f} x' if one.over_padded else ''} | {one.start_seconds:.0f} s |",
                flush=True,
            )
            for text in one.warnings:
                print(f"Warning: {text}")
    hours = projected_node_hours(study, timed)
    print(f"\nProjected for {study.name}: {hours:.3g} node-hours on nodes of {_GPUS_A_NODE} of these, one run on each.")


if __name__ == "__main__":
    with explained():
        main()
