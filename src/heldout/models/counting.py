"""Match arms whose parameters only building can tell. Run as a program, it reads the request and prints the value."""

import json
import sys
from typing import Any

import torch

from heldout.models.transformer import Transformer, parameter_count
from heldout.models.user_module import forget_imports, seeded_everywhere
from heldout.settings.base import Mistake
from heldout.specs.design import Design
from heldout.specs.own_code import describe
from heldout.study.matching import closest
from heldout.study.runs import RunSettings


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


def answer(request: dict[str, Any]) -> dict[str, Any]:
    run, other, sizes = RunSettings(**request["run"]), RunSettings(**request["other"]), request["sizes"]
    try:
        built_parameters(other, *sizes)
    except Exception as error:
        files = [file for part in other.modules() for file in getattr(part, "texts", ())] or ["its model"]
        return {"mistake": f"that arm cannot be built: {describe(error, *files)}", "at": ["arm"]}
    try:
        return {"value": closest(run, other, request["by"], sizes, _if_it_builds)}
    except Mistake as mistake:
        return {"mistake": str(mistake), "at": mistake.at}


if __name__ == "__main__":
    torch.set_num_threads(1)  # this may be a login node
    print("\n" + json.dumps(answer(json.load(sys.stdin))))
