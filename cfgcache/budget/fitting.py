"""Chooses a profile's computed steps from stock's trajectories, and its weights by least squares."""

import functools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .psnr import decibels
from .schedule import as_passes
from .solver import COMPUTED_TERMS

POINTS = 2**15  # of a latent, which is plenty for a dozen weights
RIDGE = 1e-4  # of the error to be removed, which keeps the weights' norm within MAX_WEIGHT
RESULT_RIDGE = 30
REWEIGHTINGS = 4


class Emphasis(NamedTuple):
    """An error that the denoiser is shown counts `scale * exp(slope * noise level)` times one in the result."""

    scale: float
    slope: float


# Models amplify early errors differently, so each is tried end to end. The likeliest comes first.
EMPHASES = [Emphasis(0.2, 2), Emphasis(0.3, 0), Emphasis(0.1, 4), Emphasis(0.02, 4), Emphasis(1, -2)]


def points(tensor: Tensor, count: int = POINTS) -> Tensor:
    """Returns a flat copy on the host, of the same elements for any tensor of this size."""
    flat = tensor.detach().flatten()
    flat = flat if len(flat) <= count else flat[_chosen(len(flat), count).to(flat.device)]
    return flat.to("cpu", torch.float32, copy=True)


@functools.lru_cache(maxsize=8)
def _chosen(size: int, count: int) -> Tensor:
    return torch.randint(size, [count], generator=torch.Generator().manual_seed(0), device="cpu")


def gram(vectors: Sequence[Tensor]) -> np.ndarray:
    rows = torch.stack(list(vectors)).double()
    return (rows @ rows.T).numpy()


def fit_weights(grams: Sequence[np.ndarray]) -> tuple[float, ...]:
    """Returns the terms' weights. Each sample gives the Gram matrix of its terms and, last, of its error.

    Reweighting minimises the mean of the errors' logarithms, as PSNR does, so that one wild sample does not decide.
    """
    shares = np.ones(len(grams))
    # The scheduler's result alone follows the call's own noise levels, so it is the last term to be changed.
    ridge = RIDGE * np.array([RESULT_RIDGE, *[1] * (len(grams[0]) - 2)])
    for _ in range(REWEIGHTINGS):
        total = np.tensordot(shares / shares.sum(), grams, 1)
        damping = ridge * total[-1, -1] + 1e-13 * total.diagonal()[:-1] + 1e-300
        weights = np.linalg.solve(total[:-1, :-1] + np.diag(damping), total[:-1, -1])
        shares = 1 / _errors_left(grams, weights)
    return tuple(float(f"{weight:.7g}") for weight in weights)


def closeness(grams: Sequence[np.ndarray], weights: Sequence[float]) -> float:
    """Returns the mean over the samples of their signal-to-error ratio with these weights, in dB."""
    sizes = np.array([each[0, 0] or 1 for each in grams])
    return float(np.mean(list(map(decibels, _errors_left(grams, np.array(weights)) / sizes))))


def _errors_left(grams: Sequence[np.ndarray], weights: np.ndarray) -> np.ndarray:
    mix = np.append(weights, -1)
    return np.array([max(mix @ each @ mix, 1e-15 * each[0, 0], 1e-100) for each in grams])


class Placer:
    """Finds the computed steps from which a solver could best reach stock's latents, if the denoiser made no error.

    `products` is the Gram matrix of what stock's scheduler saw: every step's latents, then outputs, then results.
    """

    def __init__(self, products: np.ndarray, levels: Sequence[float], noisy: bool, forced: Collection[int]) -> None:
        self._length = length = len(levels)
        self._levels = np.array(levels)
        self._forced = sorted({*forced, length})
        self._noisy = noisy
        basis = np.eye(3 * length, 4 * length)  # a fourth block is each step's fresh noise
        for step in range(length if noisy else 0):
            known = [block * length + each for block in (0, 1) for each in range(max(step - 1, 0), step + 1)]
            result, noise = 2 * length + step, 3 * length + step
            basis[known, noise] = -np.linalg.lstsq(products[np.ix_(known, known)], products[known, result], 1e-12)[0]
            basis[result, noise] = 1
        values, vectors = np.linalg.eigh(products)
        coordinates = (vectors * values.clip(0) ** 0.5).T @ basis  # so that rounding leaves no negative length
        self._products = coordinates.T @ coordinates

    def place(self, count: int, emphasis: Emphasis) -> str:
        """Returns the best passes, by dynamic programming over the cheapest way to each step and its terms."""
        length = self._length
        weights = np.append(emphasis.scale * np.exp(emphasis.slope * self._levels[1:]), 1)  # of each step's result
        widest = 4 * math.ceil(length / (count + 1 - len(self._forced)))
        best: dict[int, tuple[float, list[int]]] = {0: (0, [0])}
        for left in reversed(range(count)):  # computed steps after this one
            reached: dict[int, tuple[float, list[int]]] = {}
            for start, (cost, path) in best.items():
                stop = min(start + widest, length - left, next(step for step in self._forced if step > start))
                stop = length if not left and self._forced[-2:-1] <= [start] else stop
                totals = cost + self._errors(path, stop) * weights[start:stop]
                for end, total in enumerate(totals.tolist(), start + 1):
                    if end not in reached or total < reached[end][0]:
                        reached[end] = total, [*path, end]
            best = reached
        return as_passes(best[length][1], length)

    def _errors(self, path: list[int], stop: int) -> np.ndarray:
        """Returns the share of each result up to `stop` that the path's terms and its noise leave unexplained."""
        length = self._length
        span = np.arange(path[-1], stop)
        known = [path[-1], *(length + step for step in path[-COMPUTED_TERMS:])]
        terms = np.array([*known, *(3 * length + span if self._noisy else ())])
        products = self._products[np.ix_(terms, terms)]
        sizes = self._products.diagonal()[2 * length + span] + 1e-300
        factor = np.linalg.cholesky(products + np.diag(1e-11 * products.diagonal() + 1e-12 * sizes[0]))
        explained = np.square(np.linalg.solve(factor, self._products[np.ix_(terms, 2 * length + span)]))
        return np.maximum(1 - np.triu(explained, 1 - len(known) - self._noisy).sum(0) / sizes, 0)
