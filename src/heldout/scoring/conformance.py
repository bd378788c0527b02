"""The tests that any variant must pass, on made-up examples and before it is trained."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from heldout.batches.packed import Batch, Encoded
from heldout.models.aux_losses import aux_loss_warnings
from heldout.models.counting import measured
from heldout.models.transformer import Transformer, parameter_count
from heldout.models.weights import seeded_everywhere
from heldout.scoring.leaks import Effort, LeakTest, leak_test
from heldout.specs.design import Design
from heldout.store.results import Leak
from heldout.study.runs import RunSettings
from heldout.tasks.examples import END, SEPARATOR, Examples, random_stream
from heldout.usercode.findings import Findings
from heldout.usercode.loading import describe

_EFFORT = Effort(tolerance=1e-4, rounds=8, examples=3)
_WORDS = [SEPARATOR, END, *"abcdefghijklmnopqrstuv"]
_SIZES = [(1, 10), (2, 7), (3, 5), (1, 6), (4, 2), (2, 2), (1, 3), (1, 1)]  # of input and target: two padded rows
_LONGEST = 12
_SAID: dict[Leak, str] = {
    "later tokens": "a token sees later tokens, and a model that reads later tokens can copy its answer",
    "other examples": "a token sees other examples in its batch, or where they put it. "
    "Mask with layout.visible, count with layout.positions, and keep tokens apart",
}
_UNREPEATABLE = (
    "it gives other outputs on the same seed, so its runs will not repeat or resume exactly. Draw from the global "
    "generators of torch, random or numpy.random, and keep any state in buffers"
)


def findings(design: Design) -> Findings:
    """A test that raises does not keep the others from finding a leak."""
    torch.set_num_threads(1)  # this may be a login node
    found, run = Findings(), design if isinstance(design, RunSettings) else None
    batch = _windows() if run and run.data.window else _packed()
    try:
        model, cost = measured(design, len(_WORDS), _LONGEST)
    except Exception as error:
        return Findings(faults=[_failure(design, error)])
    bodies = [model.stack, model.depth] if isinstance(model, Transformer) else [model]
    found.parameters, found.own_parameters = sum(map(parameter_count, bodies)), cost.measured
    with seeded_everywhere(0, "check"), torch.no_grad():
        for parameter in (one for one in model.parameters() if one.is_floating_point()):
            parameter.add_(0.05 * torch.randn_like(parameter))  # a layer that starts at zero would hide what it sees
    examinations: list[tuple[bool, list[str], Callable[[LeakTest, Batch], Iterable[str]]]] = [
        (True, found.faults, _gradients),
        (True, found.notes, _repeats),
        (True, found.notes, lambda test, _: aux_loss_warnings(test.model)),
        (True, found.leaks, _changed_tokens),
        (False, found.leaks, _changed_tokens),
        (False, found.leaks, _decoding),
    ]
    for is_training, into, examination in examinations:
        try:
            with leak_test(model.train(is_training), run, batch, _EFFORT) as test:
                into += [text for text in examination(test, batch) if text not in into]
        except Exception as error:
            if (text := _failure(design, error)) not in found.faults:
                found.faults.append(text)
    return found


def _failure(design: Design, error: Exception) -> str:
    files = (getattr(part, "texts", None) or [str(part.module().__file__)] for part in design.modules())
    texts = [describe(error, *names) for names in files]
    return f"it cannot be built and run: {max(texts, key=len, default=repr(error))}"


def _packed() -> Batch:
    random = random_stream(0)
    rows = ([" ".join(random.choice(_WORDS[2:], size)) for size in sizes] + [""] for sizes in _SIZES)
    return Encoded(Examples.of(rows), _WORDS).batch(np.arange(len(_SIZES)), torch.device("cpu"))


def _windows() -> Batch:
    """Text is never packed, so a module for it need not keep the examples of a row apart."""
    text = torch.tensor(random_stream(0).randint(len(_WORDS), size=(4, _LONGEST + 1)))
    positions, labels = torch.arange(_LONGEST).repeat(4, 1), text[:, 1:].flatten()
    return Batch(text[:, :-1], positions, positions >= 0, torch.arange(len(labels)), labels, whole_rows=True)


def _logits(model: nn.Module, batch: Batch, seed: int) -> tuple[Tensor, Tensor | None]:
    with seeded_everywhere(seed, "check"):
        logits, extras = model(batch.tokens, batch.layout(), batch.answers)
    return logits, extras.loss


def _changed_tokens(test: LeakTest, batch: Batch) -> Iterator[str]:
    return (_SAID[leak] for leak in test.on_changed_tokens(batch))


def _decoding(test: LeakTest, batch: Batch) -> Iterator[str]:
    return (_SAID[leak] for leak in test.on_decoding(batch))


def _gradients(test: LeakTest, batch: Batch) -> Iterator[str]:
    """Over several draws, since a random module may leave a layer out of one."""
    learning = {name: value for name, value in test.model.named_parameters() if value.requires_grad}
    for seed in range(20):
        logits, own = _logits(test.model, batch, seed)
        (nn.functional.cross_entropy(logits, batch.labels) + (0 if own is None else own)).backward()
        if not (unused := [name for name, value in learning.items() if value.grad is None]):
            break
    gradients = [value.grad for value in learning.values() if value.grad is not None]
    if not all(one.isfinite().all() for one in (logits, *gradients)):
        yield "its output or its gradients are not finite"
    if unused:
        yield f"{unused[0]} gets no gradient. Use it, or make it with requires_grad=False"


@torch.no_grad()
def _repeats(test: LeakTest, batch: Batch) -> Iterator[str]:
    model = test.model
    saved, outputs = {name: value.clone() for name, value in model.state_dict().items()}, []
    for _ in range(6):
        outputs.append(_logits(model, batch, 0)[0])
        model.load_state_dict(saved)
    if not all(torch.allclose(one, outputs[0], atol=1e-4, equal_nan=True) for one in outputs):
        yield _UNREPEATABLE
