"""Values to compare with, made apart from the package."""

import numpy as np
from scipy.special import expit


def every_value(fmt):
    return np.arange(2**fmt.bits).astype(fmt.unsigned).view(fmt.dtype)


def gelu(x):
    return x * expit(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3))
