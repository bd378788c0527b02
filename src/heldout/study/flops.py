"""The size of a run's work, from its settings alone."""

from heldout.study.runs import RunSettings


def forward_flops(run: RunSettings, vocabulary: int, tokens: float, answers: float, pairs: float) -> float:
    """FLOPs of the useful matrix products in a forward pass.

    `answers` counts the tokens with a loss, and `pairs` the (query, key) pairs that attention may see.
    The last block's output and feed-forward, and the logits, are computed for answers only.
    """
    width, layers = run.model.width, run.model.layers
    before_attention, after_attention = 3 * width**2, (1 + 2 * run.model.feed_forward) * width**2
    per_token = run.front_end.products(width) + layers * before_attention + (layers - 1) * after_attention
    per_answer = after_attention + width * vocabulary
    return 2 * (tokens * per_token + answers * per_answer + pairs * layers * 2 * width)


def estimated_training_flops(run: RunSettings) -> float:
    return 3 * run.train.steps * run.train.batch_size * _example_flops(run)


def estimated_scoring_flops(run: RunSettings) -> float:
    return scored_examples(run) * _example_flops(run)


def scored_examples(run: RunSettings) -> int:
    scored = run.data.size().scored
    return min(scored, 2 * (run.data.max_scored or scored))


def estimated_parameters(run: RunSettings) -> int:
    width = run.model.width
    body = run.model.layers * (4 + 2 * run.model.feed_forward) * width**2
    return body + 2 * run.data.size().vocabulary * width + run.front_end.products(width)


def _example_flops(run: RunSettings) -> float:
    size = run.data.size()
    return forward_flops(run, size.vocabulary, size.tokens, size.answer_tokens, size.tokens**2 / 2)
