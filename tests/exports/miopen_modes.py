"""What each of MIOpen's modes means, by its number."""

import numpy as np
from scipy.special import expit

ALPHA, BETA, GAMMA = 0.75, 0.5, 1.5
MODES = [
    lambda x: x,
    expit,
    lambda x: BETA * np.tanh(ALPHA * x),
    lambda x: np.maximum(x, 0),
    lambda x: np.logaddexp(x, 0),
    np.abs,
    lambda x: np.maximum(ALPHA + BETA * x, 0) ** GAMMA,
    lambda x: np.clip(x, 0, ALPHA),
    lambda x: np.where(x > 0, x, ALPHA * x),
    lambda x: np.where(x > 0, x, ALPHA * np.expm1(np.minimum(x, 0))),
]
