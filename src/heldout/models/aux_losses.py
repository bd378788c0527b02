"""Find losses that a layer keeps in `self.aux_loss`, where other code bases look for them and heldout does not."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from heldout.models.attention import Layout
from heldout.models.transformer import Transformer, device_of


def aux_loss_warnings(model: nn.Module) -> list[str]:
    keeps_one = any(hasattr(module, "aux_loss") for module in model.modules())
    if not (keeps_one and isinstance(model, Transformer) and (names := unread_aux_losses(model))):
        return []
    owners = ", ".join(dict.fromkeys(type(model.get_submodule(name)).__name__ for name in names))
    return [
        f"nothing reads the aux_loss of {owners}, so it is no part of the training loss. "
        "Call heldout.add_loss(name, loss) in forward"
    ]


def copy_of(model: nn.Module) -> nn.Module:
    """torch refuses to copy a tensor that a module kept from a training step, since it has a graph."""
    kept = tree_leaves([list(vars(module).values()) for module in model.modules()])
    return copy.deepcopy(model, {id(one): one.detach() for one in kept if isinstance(one, Tensor) and not one.is_leaf})


def unread_aux_losses(model: Transformer) -> list[str]:
    """The names of submodules whose `aux_loss` does not reach the training loss. The model is left as it was.

    It tries one short example, since a layer may set the attribute only in `forward`, and its owner may hand it on.
    """
    device, was_training = device_of(model), model.training
    before = {name: value.clone() for name, value in model.state_dict().items()}
    places = torch.arange(min(4, model.longest), device=device)[None]
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
        logits, extras = model.train()(places % 2, Layout(places, places >= 0), places[0])
    reached = _behind([logits, *extras.losses.values()])
    kept = {name: loss for name, module in model.named_modules() if (loss := _taken(module)) is not None}
    model.train(was_training).load_state_dict(before)
    return [name for name, loss in kept.items() if getattr(loss, "grad_fn", None) not in reached]


def _taken(module: nn.Module) -> object:
    """The module keeps it without its graph, with which the model could not be copied."""
    loss = getattr(module, "aux_loss", None)
    if isinstance(loss, Tensor) and "aux_loss" in vars(module):
        vars(module)["aux_loss"] = loss.detach()
    return None if callable(loss) else loss


def _behind(outputs: list[Tensor]) -> set[Any]:
    """Every step of autograd's graph that leads to one of these."""
    found: set[Any] = set()
    waiting: list[Any] = [output.grad_fn for output in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return found
