"""Rounding weights so that their errors cancel."""

from collections.abc import Callable

import numpy as np

from graphopt import Array

# Columns are rounded one by one, but the errors of earlier batches reach them in one product.
_BATCH = 32
_PANEL = 192


def compensated(
    exact: Array, products: Array, nearest: Callable[[int, Array], Array], damping: float
) -> Array:
    """Round each weight so as to cancel the errors of those rounded before it, as GPTQ does.

    With products = L L', the output's error is |(exact - rounded) L|. L is triangular, so going
    from the last column to the first, each column has one term of that sum to itself. `nearest`
    rounds the wanted values of a column. Both arrays may have leading axes.
    """
    size, feedback = exact.shape[-1], damped_root(products, damping)
    feedback /= np.diagonal(feedback, axis1=-2, axis2=-1)[..., None].copy()
    columns = np.array(exact.swapaxes(-2, -1), order="C")
    errors = np.zeros_like(columns)
    for end in range(size, 0, -_BATCH):
        start = max(end - _BATCH, 0)
        wanted = columns[..., start:end, :] + feedback[..., start:end, end:] @ errors[..., end:, :]
        for at in reversed(range(start, end)):
            recent = feedback[..., at : at + 1, at + 1 : end] @ errors[..., at + 1 : end, :]
            rounded = nearest(at, wanted[..., at - start, :] + recent[..., 0, :])
            errors[..., at, :] = columns[..., at, :] - rounded
            columns[..., at, :] = rounded
    return columns.swapaxes(-2, -1)


def damped_root(products: Array, damping: float) -> Array:
    """The upper triangle has L', where L L' is `products` plus `damping` times its mean diagonal.

    It goes by panels in single precision. LAPACK would take four times as long, and many copies.
    """
    root, size = products.astype(np.float32), products.shape[-1]
    ridge = damping * np.trace(products, axis1=-2, axis2=-1, dtype=np.float64) / size
    ridge = (ridge + np.finfo(np.float32).tiny)[..., None, None]
    for start in range(0, size, _PANEL):
        panel, above = root[..., start : start + _PANEL, start:], root[..., :start, start:]
        width = panel.shape[-2]
        panel -= above[..., :width].swapaxes(-2, -1) @ above
        corner = np.linalg.cholesky(panel[..., :width] + ridge * np.eye(width))
        panel[..., width:] = np.linalg.inv(corner) @ panel[..., width:]
        panel[..., :width] = corner.swapaxes(-2, -1)
    return root
