"""Settings of the whole process that decide how a run's sums come out."""

import os

import torch

from heldout.study.model import TrainSettings


def prepare_process() -> None:
    """Call it before anything uses the GPU: cuBLAS reads this once, and is not repeatable without it."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


def prepare_run(settings: TrainSettings) -> None:
    torch.set_num_threads(settings.threads)
    if settings.deterministic != torch.are_deterministic_algorithms_enabled():  # the call imports the compiler
        torch.use_deterministic_algorithms(settings.deterministic)
