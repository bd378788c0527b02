"""Match arms whose parameters only building can tell."""

import torch

from heldout.models.transformer import Transformer, parameter_count
from heldout.models.weights import seeded_everywhere
from heldout.settings.base import Mistake
from heldout.specs.design import Design
from heldout.study.matching import closest
from heldout.study.runs import RunSettings
from heldout.usercode.loading import describe, forget_imports


def built_parameters(design: Design, vocabulary: int, longest: int) -> int:
    """With no memory for the weights, unless a module needs their values to be built."""

    def on(device: str) -> int:
        forget_imports()
        with seeded_everywhere(0, "building"), torch.device(device):
            return parameter_count(Transformer(design, vocabulary, longest))

    try:
        return on("meta")
    except (RuntimeError, TypeError):
        return on("cpu")


def _if_it_builds(design: Design, vocabulary: int, longest: int) -> int | None:
    try:
        return built_parameters(design, vocabulary, longest)
    except Exception:  # a module refuses a size in any way that it likes
        return None


def closest_by_building(run: RunSettings, other: RunSettings, by: str, sizes: tuple[int, int]) -> int:
    torch.set_num_threads(1)  # this may be a login node
    try:
        built_parameters(other, *sizes)
    except Exception as error:
        files = [file for part in other.modules() for file in getattr(part, "texts", ())] or ["its model"]
        raise Mistake(f"that arm cannot be built: {describe(error, *files)}", "arm") from None
    return closest(run, other, by, sizes, _if_it_builds)
