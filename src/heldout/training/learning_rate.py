"""The learning rate at each step."""

import math
from collections.abc import Callable

from heldout.specs.model import TrainSettings

_DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda t: 1 - t,
    "sqrt": lambda t: 1 - math.sqrt(t),
    "cosine": lambda t: (1 + math.cos(math.pi * t)) / 2,
    "square": lambda t: 1 - t * t,
}


def learning_rate(settings: TrainSettings, step: int) -> float:
    """Warmup-stable-decay is that of Hagele et al. (2024). `step` counts from 0."""
    if settings.schedule == "inverse_sqrt":
        peak = max(settings.warmup_steps, 1)
        return settings.learning_rate * min((step + 1) / peak, math.sqrt(peak / (step + 1)))
    warming = step / settings.warmup_steps if step < settings.warmup_steps else 1.0
    decay_steps = math.floor(settings.decay_share * settings.steps + 1e-9)
    into_decay = max(0, step - (settings.steps - decay_steps)) / max(decay_steps, 1)
    return settings.learning_rate * min(warming, _DECAYS[settings.decay_shape](into_decay))
