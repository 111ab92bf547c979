"""A linear model of a duration, kept current by a Kalman filter."""

import math

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]

_FORGETTING = 1 / 2000  # how far the covariance moves back to the prior's at each observation
_DRIFT = 0.15  # the share of the timings' variance that lasts, as a change in the machine's speed
_MAX_SURPRISE = 2.5  # standard deviations; an outlier counts no more than this
_FIRST_NOISE = 0.1**2  # the relative variance of a timing
_MIN_NOISE = 0.01**2
_NOISE_MEMORY = 16  # observations
_EXPLORATION = 0.5  # the spread of a sample, in standard deviations


class OnlineFit:
    """A fit of seconds as `features @ coefficients`, with no negative coefficient. The first feature is the constant 1.

    The prior gives only the coefficients' proportions, and the first observation sets their scale. A machine that slows
    down does so for all shapes, so a lasting surprise scales all coefficients instead of being blamed on one shape.
    """

    def __init__(self, prior: Vector, covariance: Vector) -> None:
        self.mean = prior
        self._covariance = covariance
        self._prior = prior
        self._prior_covariance = covariance
        self._first_features: Vector | None = None
        self._noise = _FIRST_NOISE

    @property
    def is_known(self) -> bool:
        """Whether anything has been observed."""
        return self._first_features is not None

    def observe(self, features: Vector, seconds: float) -> None:
        """Updates the fit with one timing."""
        if self._first_features is None:
            self._set_scale(features, seconds)
            return

        # Predict: the coefficients may have changed since the last timing, each alone or all together.
        mean = self.mean
        scale = (self._first_features @ mean) / (self._first_features @ self._prior)
        covariance = (1 - _FORGETTING) * self._covariance + (_FORGETTING * scale**2) * self._prior_covariance
        covariance += (_DRIFT * self._noise * mean)[:, None] * mean

        # Compare: the surprise is the error of the prediction, in standard deviations.
        expected = float(features @ mean)
        cross_covariance = covariance @ features
        noise = self._noise * min(expected, seconds) ** 2
        deviation = math.sqrt(float(features @ cross_covariance) + noise)
        surprise = max(-_MAX_SURPRISE, min(_MAX_SURPRISE, (seconds - expected) / deviation))

        # Correct: the noise is tuned so that surprises have a variance of 1.
        self._noise = min(1.0, max(_MIN_NOISE, self._noise * (1 + (surprise**2 - 1) / _NOISE_MEMORY)))
        gain = cross_covariance / deviation
        self._covariance = covariance - gain[:, None] * gain
        self.mean = self._without_negatives(mean + surprise * gain)

    def doubt_scale(self, relative_variance: float) -> None:
        """Makes the common scale of the coefficients less certain."""
        self._covariance = self._covariance + relative_variance * np.outer(self.mean, self.mean)

    def sample(self, rng: np.random.Generator) -> Vector:
        """Returns plausible coefficients. Acting on them tries the shapes that are in doubt (Thompson, 1933)."""
        variances, axes = np.linalg.eigh(self._covariance)
        steps = np.sqrt(variances.clip(min=0)) * rng.standard_normal(len(variances))
        return self._without_negatives(self.mean + _EXPLORATION * (axes @ steps))

    def _set_scale(self, features: Vector, seconds: float) -> None:
        """Scales the prior to the first timing. That one pays for warming up, so the scale stays in doubt."""
        self._first_features = features
        scale = seconds / (features @ self._prior)
        self.mean = self._prior * scale
        self._covariance = self._prior_covariance * scale**2 + np.outer(self.mean, self.mean)
        self._covariance[0, 0] += (seconds / 2) ** 2  # however large that step was, its size may not matter

    def _without_negatives(self, coefficients: Vector) -> Vector:
        """Raises each negative coefficient to 0 along the direction that is least known, which keeps the fit."""
        for _ in range(len(coefficients)):
            lowest = coefficients.argmin()
            if coefficients[lowest] >= -1e-3 * coefficients.max():
                break
            column = self._covariance[lowest]
            coefficients = coefficients - column * (coefficients[lowest] / column[lowest])
        return coefficients.clip(min=1e-12)
