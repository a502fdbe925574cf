"""Picks each row's next token with one uniform random number."""

import torch
from torch import Tensor

_USUAL_NUCLEUS = 128


def draw(logits: Tensor, uniforms: Tensor, temperature: float, top_p: float) -> tuple[Tensor, Tensor]:
    """Returns the tokens, and their log-probs within the nucleus."""
    logprobs = (logits.float() / temperature).log_softmax(-1)
    probabilities = logprobs.exp()
    if top_p < 1:
        probabilities = nucleus(probabilities, top_p)
    token, mass = invert(probabilities, uniforms)
    return token, logprobs.gather(1, token[:, None])[:, 0] - mass.log().float()


def invert(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Inverts each row's cumulative distribution. Returns the tokens, and the sum of each row's weights."""
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    token = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
    return token[:, 0], cumulative[:, -1]


def nucleus(probabilities: Tensor, top_p: float, candidates: int = _USUAL_NUCLEUS) -> Tensor:
    """Sets all but each row's nucleus to 0. Sorting a whole vocabulary takes about as long as a small model's pass."""
    vocabulary = probabilities.shape[1]
    ordered, order = probabilities.topk(min(candidates, vocabulary))
    mass = ordered.cumsum(-1)
    kept = torch.zeros_like(probabilities).scatter_(1, order, ordered * (mass - ordered < top_p))
    is_wider = mass[:, -1] < top_p
    if candidates < vocabulary and is_wider.any():
        kept[is_wider] = nucleus(probabilities[is_wider], top_p, vocabulary)
    return kept
