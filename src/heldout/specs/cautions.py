"""What is allowed in a design, but may mislead whoever reads its scores."""

from heldout.specs.design import Design
from heldout.specs.model import TrainSettings


def run_warnings(design: Design, train: TrainSettings, lengths: tuple[int, int] | None) -> list[str]:
    found = position_warnings(design, lengths)
    if design.learner.has_model and train.warmup_steps >= train.steps:
        found.append(
            f"the warm-up of {train.warmup_steps:,} steps lasts the whole run of {train.steps:,}, so it never trains "
            f"at its learning rate of {train.learning_rate:g}. Lower warmup_steps"
        )
    return found


def position_warnings(design: Design, lengths: tuple[int, int] | None) -> list[str]:
    """`lengths` are those of the longest training and held-out examples, if known."""
    found = []
    if design.learner.has_model and design.learner.has_blocks and "positions" in design.idle_keys(design.model):
        found.append(
            f"the model gets no positions, since {design.model.positions} acts only on built-in attention. "
            "Give the arm positions of another kind, or positions: none if that is meant"
        )
    if lengths and design.leaves_positions_untrained(*lengths):
        found.append(
            f"held-out examples have up to {lengths[1]} tokens and training ones {lengths[0]}, so some are scored "
            "with weights for positions that never learn. A low score may show only that"
        )
    return found
