"""Inputs at other sizes, derived from a corpus model's one input set."""

import numpy as np
import onnx

from .models import CorpusModel, Feeds, read_feeds

FreeAxes = dict[str, list[int]]

MASK = "attention_mask"


def free_axes(model: CorpusModel) -> FreeAxes:
    """For each input, the axes whose size the model leaves open."""
    graph = onnx.load(model.path, load_external_data=False).graph
    return {
        value.name: [
            axis for axis, dim in enumerate(value.type.tensor_type.shape.dim) if dim.dim_value <= 0
        ]
        for value in graph.input
    }


def variants(model: CorpusModel) -> dict[str, Feeds]:
    """Input sets by label. The original may refuse some of them."""
    feeds, axes = read_feeds(model.inputs), free_axes(model)
    found = {"given": feeds}
    shorter = rescaled(feeds, axes, 0.5)
    if any(shorter[name].shape != feeds[name].shape for name in feeds):
        found |= {"shorter": shorter, "longer": rescaled(feeds, axes, 1.5)}
    found["batch 3"] = batched(found.get("shorter", feeds), axes, 3)
    if MASK in feeds:
        found["padded right"] = padded(found["batch 3"], left=False)
        found["padded left"] = padded(found["batch 3"], left=True)
    if model.other_inputs.exists():
        found["other"] = read_feeds(model.other_inputs)
    return found


def batched(feeds: Feeds, axes: FreeAxes, size: int) -> Feeds:
    """A batch of differing rows. The batch axis is an input's first free axis of size 1."""
    result = dict(feeds)
    for name, value in feeds.items():
        if batch_axes := [axis for axis in axes[name] if value.shape[axis] == 1]:
            rows = [np.roll(value, 5 * row) for row in range(size)]
            result[name] = np.concatenate(rows, batch_axes[0])
    return result


def rescaled(feeds: Feeds, axes: FreeAxes, factor: float) -> Feeds:
    """Every free axis but the batch, cropped or repeated to `factor` times its size."""
    result = {}
    for name, value in feeds.items():
        for axis in axes[name]:
            if (size := value.shape[axis]) > 1:
                value = value.take(range(int(size * factor)), axis, mode="wrap")
        result[name] = value
    return result


def padded(feeds: Feeds, *, left: bool) -> Feeds:
    """Each row after the first has three more padding tokens than the one before."""
    mask = feeds[MASK].copy()
    for row in range(1, len(mask)):
        mask[row, -3 * row :] = 0
    return feeds | {MASK: np.ascontiguousarray(mask[:, ::-1]) if left else mask}
