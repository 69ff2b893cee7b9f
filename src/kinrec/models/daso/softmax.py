"""Exact expectations under a generator's softmax, with hand-derived gradients.

Autograd would keep a (users, candidates) tensor for every operation. Here a step holds two: the probabilities, and the
gradient of the logits. The discriminator's scores exist only for one block of candidates at a time.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kinrec.training import shapes

#: The number of discriminator scores in a block on the CPU, where a block should stay in the cache.
BLOCK_SIZE = 2**18
#: exp2 is about twice as fast as exp. It overflows at 128, and D is already 1 in float32 at 25.
LOG2_E, MAX_LOG2_ODDS = math.log2(math.e), 120.0
#: Added to the standard deviation of a user's rewards.
REWARD_STD_EPSILON = 1e-3


@dataclass(frozen=True)
class PairScores:
    """The scores `users @ columns.T + bias`, as factors with shapes (users, dim), (candidates, dim), (candidates,)."""

    users: Tensor
    columns: Tensor
    bias: Tensor

    def iterate_odds(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield each block of candidates with exp(scores), which is D / (1 - D), in a tensor of the caller's own."""
        width = len(self.columns) if shapes.uses_static_shapes(self.users) else -(-BLOCK_SIZE // len(self.users))
        for start in range(0, len(self.columns), width):
            block = slice(start, start + width)
            scores = torch.addmm(self.bias[block], self.users, self.columns[block].T, beta=LOG2_E, alpha=LOG2_E)
            yield block, scores.clamp_max_(MAX_LOG2_ODDS).exp2_()


class Policy:
    """G of equations 3 and 8 for a batch of users. Each method returns a sum over users, weighted by `weights`."""

    def __init__(self, logits: Tensor, weights: Tensor) -> None:
        """`logits`, of shape (users, candidates), is overwritten. Afterwards it serves only to receive gradients."""
        self.weights, self._logits = weights, logits
        buffer = logits.detach()
        max_logits = buffer.amax(1)
        self.probabilities = torch.softmax(buffer, 1, out=buffer)
        self._log_normalizers = max_logits - buffer.amax(1).log()

    def compute_log_normalizer(self) -> Tensor:
        """Return log Σ exp(logits), whose gradient is G."""
        gradient = self.probabilities * self.weights[:, None]
        return attach_gradients(self.weights @ self._log_normalizers, [self._logits], [gradient])

    def compute_generated_loss(self, scores: PairScores) -> Tensor:
        """Return -E log(1 - D), differentiable in the discriminator's `scores`, where its gradient is G · D."""
        inputs = [scores.users, scores.columns, scores.bias]
        with torch.no_grad():
            user_gradient, column_gradient, bias_gradient = gradients = list(map(torch.zeros_like, inputs))
            user_losses, weighted_users = torch.zeros_like(self.weights), scores.users * self.weights[:, None]
            for block, odds in scores.iterate_odds():
                probabilities, normalizers = self.probabilities[:, block], odds + 1
                score_gradient = odds.div_(normalizers).mul_(probabilities)
                user_losses += normalizers.log_().mul_(probabilities).sum(1)
                user_gradient.addmm_(score_gradient, scores.columns[block])
                torch.mm(score_gradient.T, weighted_users, out=column_gradient[block])
                torch.mv(score_gradient.T, self.weights, out=bias_gradient[block])
            user_gradient *= self.weights[:, None]
        return attach_gradients(self.weights @ user_losses, inputs, gradients)

    def compute_expected_reward(self, scores: PairScores, standardize: bool) -> Tensor:
        """Return E[K] for the reward K = -log(1 - D), differentiable in the logits, with the gradient G · (K - E[K]).

        With `standardize`, each user's gradient is divided by the standard deviation of K under G.
        """
        with torch.no_grad():
            gradient = torch.empty_like(self.probabilities)
            means, mean_squares = torch.zeros_like(self.weights), torch.zeros_like(self.weights)
            for block, odds in scores.iterate_odds():
                rewards = odds.add_(1).log_()
                weighted_rewards = torch.mul(rewards, self.probabilities[:, block], out=gradient[:, block])
                means += weighted_rewards.sum(1)
                if standardize:
                    mean_squares += rewards.mul_(weighted_rewards).sum(1)
            scales = self.weights
            if standardize:
                scales = scales / ((mean_squares - means**2).clamp_min(0).sqrt() + REWARD_STD_EPSILON)
            gradient.addcmul_(self.probabilities, means[:, None], value=-1).mul_(scales[:, None])
        return attach_gradients(self.weights @ means, [self._logits], [gradient])

    def sample_positions(self, count: int) -> Tensor:
        """Draw candidate positions with replacement, with shape (users, count).

        `torch.multinomial` would raise on NaN before the training loop can report the divergence.
        """
        cumulative = self.probabilities.cumsum(1)
        draws = torch.rand(len(cumulative), count, device=cumulative.device) * cumulative[:, -1:]
        return torch.searchsorted(cumulative, draws, right=True).clamp_max_(cumulative.shape[1] - 1)

    def estimate_expected_reward(self, positions: Tensor, rewards: Tensor, standardize: bool) -> Tensor:
        """As `compute_expected_reward`, by REINFORCE from `sample_positions` and their `rewards` of the same shape."""
        value = self.weights @ rewards.mean(1)
        if standardize:
            deviations, means = torch.std_mean(rewards, 1, correction=0, keepdim=True)
            rewards = (rewards - means) / (deviations + REWARD_STD_EPSILON)
        terms = rewards * (self.weights[:, None] / rewards.shape[1])
        gradient = (self.probabilities * -terms.sum(1, keepdim=True)).scatter_add_(1, positions, terms)
        return attach_gradients(value, [self._logits], [gradient])


def attach_gradients(value: Tensor, inputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> Tensor:
    """Return the scalar `value`, with the given gradient for each of `inputs`. It allows one backward pass."""
    result: Tensor = _PrecomputedGradients.apply(value, gradients, *inputs)  # type: ignore[no-untyped-call]
    return result


class _PrecomputedGradients(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: Tensor, gradients: Sequence[Tensor], *inputs: Tensor) -> Tensor:
        context.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(context: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradients = vars(context).pop("gradients")
        return None, None, *(gradient.mul_(output_gradients[0]) for gradient in gradients)
