"""A linear model of a duration, kept current by a Kalman filter."""

import math

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]

_FORGETTING = 1 / 2000  # of the coefficients, per observation
_DRIFT = 0.15  # the share of the timings' variance that lasts, as a change in the machine's speed
_OUTLIER = 2.5  # standard deviations, beyond which a surprise counts no more
_LEAST_NOISE = 0.01**2
_EXPLORATION = 0.5  # standard deviations of a sample


class OnlineFit:
    """Seconds as `features @ coefficients`, none of which is negative. The first feature is the constant 1.

    The prior gives only their proportions; the first observation sets the scale. A machine that slows down does so
    for all shapes, so a lasting surprise scales all coefficients instead of being blamed on the shape at hand.
    """

    def __init__(self, prior: Vector, covariance: Vector) -> None:
        self.mean = prior
        self._covariance = covariance
        self._prior = prior
        self._prior_covariance = covariance
        self._reference: Vector | None = None  # the first observation's features
        self._noise = 0.1**2  # relative variance

    @property
    def is_known(self) -> bool:
        return self._reference is not None

    def observe(self, features: Vector, seconds: float) -> None:
        if self._reference is None:
            self._reference, scale = features, seconds / (features @ self._prior)
            self.mean = self._prior * scale
            self._covariance = self._prior_covariance * scale**2 + np.outer(self.mean, self.mean)
            self._covariance[0, 0] += (seconds / 2) ** 2  # however large that step was, its size may not matter
            return  # it pays for warming up, so the scale stays in doubt
        mean = self.mean
        scale = (self._reference @ self.mean) / (self._reference @ self._prior)
        covariance = (1 - _FORGETTING) * self._covariance + (_FORGETTING * scale**2) * self._prior_covariance
        covariance += (_DRIFT * self._noise * mean)[:, None] * mean

        expected = float(features @ mean)
        spread = covariance @ features
        noise = self._noise * min(expected, seconds) ** 2
        variance = float(features @ spread) + noise
        surprise = max(-_OUTLIER, min(_OUTLIER, (seconds - expected) / math.sqrt(variance)))
        self._noise = min(1.0, max(_LEAST_NOISE, self._noise * (1 + (surprise**2 - 1) / 16)))
        spread /= math.sqrt(variance)
        self._covariance = covariance - spread[:, None] * spread
        self.mean = self._without_negatives(mean + surprise * spread)

    def doubt_scale(self, relative_variance: float) -> None:
        self._covariance = self._covariance + relative_variance * np.outer(self.mean, self.mean)

    def sample(self, rng: np.random.Generator) -> Vector:
        """Plausible coefficients. Acting on them tries the shapes that are in doubt (Thompson, 1933)."""
        variances, axes = np.linalg.eigh(self._covariance)
        steps = np.sqrt(variances.clip(min=0)) * rng.standard_normal(len(variances))
        return self._without_negatives(self.mean + _EXPLORATION * (axes @ steps))

    def _without_negatives(self, coefficients: Vector) -> Vector:
        """Raises each to 0 along the direction that is least known, which keeps what was observed."""
        for _ in range(len(coefficients)):
            if coefficients[lowest := coefficients.argmin()] >= -1e-3 * coefficients.max():
                break
            column = self._covariance[lowest]
            coefficients = coefficients - column * (coefficients[lowest] / column[lowest])
        return coefficients.clip(min=1e-12)
