"""The user's own optimizer: any `torch.optim.Optimizer` whose `step` needs no closure."""

import copy

import torch
from torch import Tensor, nn

from heldout.errors import HeldoutError
from heldout.models.transformer import device_of
from heldout.models.weights import seeded
from heldout.specs.model import TrainSettings
from heldout.specs.optimizers import ModuleOptimizer
from heldout.training.optimizers import Optimizer
from heldout.training.optimizers.snapshot import Snapshot
from heldout.usercode.loading import call


class OwnOptimizer(Optimizer):
    def __init__(self, model: nn.Module, settings: TrainSettings) -> None:
        self.snapshot = _tried(model, settings)
        super().__init__(model, settings)
        self.own = _built(model, settings)
        first = float(self.own.param_groups[0]["lr"])
        self.factors = [float(group["lr"]) / first for group in self.own.param_groups]
        self.is_ahead = False  # of the snapshot

    @property
    def state(self) -> dict[str, Tensor]:
        """Whoever reads this may copy a checkpoint into it, so the next update starts from it."""
        if self.is_ahead:
            self.snapshot.take(self.own)
            self.is_ahead = False
        return self.snapshot.tensors

    @state.setter
    def state(self, more: dict[str, Tensor]) -> None:
        self.snapshot.tensors |= more

    def update(self, gradients: dict[str, Tensor], rate: float | Tensor) -> None:
        if not self.is_ahead:
            self.snapshot.restore(self.own)
            self.is_ahead = True
        for group, factor in zip(self.own.param_groups, self.factors, strict=True):
            group["lr"] = rate * factor
        self.own.step()


def _built(model: nn.Module, train: TrainSettings) -> torch.optim.Optimizer:
    given = train.optimizer
    assert isinstance(given, ModuleOptimizer)
    with seeded(0, "optimizer"):
        built = call(given, "build", model, train=train)
    if not isinstance(built, torch.optim.Optimizer):
        raise HeldoutError(f"{given.file}: build must return a torch.optim.Optimizer.")
    if not built.param_groups[0].get("lr") or any(group.get("lr") is None for group in built.param_groups):
        raise HeldoutError(f"{given.file}: each group needs an 'lr' for the schedule to set, and the first above 0.")
    return built


def _tried(model: nn.Module, train: TrainSettings) -> Snapshot:
    """Steps on copies show the form of the state, and that it is all that resuming needs."""
    going, device = _built(copied := copy.deepcopy(model), train), device_of(model)
    for step in range(2):
        _made_up_step(copied, going, step)
    (snapshot := Snapshot(going, device)).take(going)
    resumed = _built(other := copy.deepcopy(model), train)
    other.load_state_dict(copied.state_dict())
    snapshot.restore(resumed)
    for pair in ((copied, going), (other, resumed)):
        _made_up_step(*pair, 2)
    pairs = zip(copied.parameters(), other.parameters(), strict=True)
    if not all(torch.allclose(a, b, rtol=1e-6, atol=1e-9, equal_nan=True) for a, b in pairs):
        assert isinstance(train.optimizer, ModuleOptimizer)
        raise HeldoutError(
            f"{train.optimizer.file}: the optimizer would not resume exactly. "
            "Keep all that it remembers in self.state[weight] or in its param_groups."
        )
    return Snapshot(going, device)


@torch.no_grad()
def _made_up_step(model: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> None:
    with seeded(step, "optimizer"):
        if device_of(model).type == "cuda":
            torch.cuda.manual_seed(step)  # each real step seeds it anew
        for weight in model.parameters():
            weight.grad = 0.01 * torch.randn_like(weight) if weight.requires_grad else None
        optimizer.step()


build = OwnOptimizer
