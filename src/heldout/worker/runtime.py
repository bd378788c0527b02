"""Settings of the whole process that a run depends on."""

import os

import torch

from heldout.specs.model import TrainSettings


def prepare_process() -> None:
    """Call it before anything uses the GPU or the compiler, which read these once."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS is not repeatable without it
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "8")  # or each of a node's workers would start 32


def prepare_run(settings: TrainSettings) -> None:
    torch.set_num_threads(settings.threads)
    if settings.deterministic != torch.are_deterministic_algorithms_enabled():  # the call imports the compiler
        torch.use_deterministic_algorithms(settings.deterministic)
