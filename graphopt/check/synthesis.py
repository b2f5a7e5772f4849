"""Making up values for a model's inputs, in the manner of a given sample where there is one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from graphopt.base.types import Array
from graphopt.check.domains import domain_of
from graphopt.check.fragment import declared_type, is_plain
from graphopt.check.probes import Domain, draw, padded
from graphopt.check.sizing import Sizes, Sizing
from graphopt.graph.shapes import Shapes
from graphopt.ort.arrays import Shape, is_narrow

_OVERRIDDEN_ELEMENTS = 4096
_SETTING_ELEMENTS = 8
_MAX_BRANCH_VALUES = 8


class Synthesizer:
    """Besides the kinds of probe, it knows "varied": like the sample, but at other sizes."""

    def __init__(
        self, model: ir.Model, shapes: Shapes, sample: Mapping[str, Any], seed: int
    ) -> None:
        self._inputs = list(model.graph.inputs)
        self._sample = sample
        self._domains = {
            value: domain_of(value, value.dtype, shapes, lambda node: True)
            for value in self._inputs
            if value.dtype and (is_plain(value.dtype) or value.dtype is ir.DataType.STRING)
        }
        self.sizing = Sizing(self._inputs)
        self.rng = np.random.default_rng(seed)

    def feeds(self, sizes: Sizes, kind: str, *, override: bool, cautious: bool) -> dict[str, Any]:
        """With `cautious`, integers are kept to what masks, lengths and indices usually hold."""
        feeds = {}
        for value in self._inputs:
            name, shape = value.name or "", self.sizing.shape(value, sizes)
            like = self._sample.get(name)
            if value.const_value is not None and like is None:
                if not override or value.const_value.size > _OVERRIDDEN_ELEMENTS:
                    continue
                like = value.const_value.numpy()
                shape = like.shape
            domain = self._domains.get(value)
            if domain is None or not isinstance(value.type, ir.TensorType):
                if like is not None:
                    feeds[name] = like
                elif declared_type(value).HasField("map_type"):
                    feeds[name] = self._map(value, kind)
                elif domain is not None:
                    is_sequence = isinstance(value.type, ir.SequenceType)
                    items = [draw(domain, shape, "signed", self.rng) for _ in range(3)]
                    feeds[name] = items if is_sequence else items[0]
            elif domain.dtype.kind == "f" and not is_narrow(domain.dtype):
                feeds[name] = self._floats(domain, shape, kind, like)
            elif cautious and domain.dtype.kind in "iub":
                feeds[name] = self._usual_integers(domain, shape, kind, like)
            else:
                feeds[name] = draw(domain, shape, kind, self.rng)
        return feeds

    def branch_values(self) -> list[dict[str, Array]]:
        """Values of one-element inputs that lie on each side of what they are compared with."""
        found = []
        for value, domain in self._domains.items():
            dims = value.shape
            if dims is not None and all(dim == 1 for dim in dims):
                marks = [
                    *domain.landmarks,
                    *(m + step for m in domain.landmarks for step in (1, -1)),
                ]
                for mark in (True, False) if domain.dtype.kind == "b" else dict.fromkeys(marks):
                    found.append(
                        {value.name or "": np.full(dims.numpy(), mark).astype(domain.dtype)}
                    )
        return found[:_MAX_BRANCH_VALUES]

    def _map(self, value: ir.Value, kind: str) -> dict[Any, Any]:
        """A map with the keys that its readers know."""
        declared = declared_type(value).map_type
        has_words = declared.key_type == ir.DataType.STRING
        vocabulary = "string_vocabulary" if has_words else "int64_vocabulary"
        known = (node.attributes.get(vocabulary) for node in value.consumers())
        keys = next((found.value for found in known if found), ["a", "b"] if has_words else [0, 1])
        dtype = ir.DataType(declared.value_type.tensor_type.elem_type or ir.DataType.FLOAT)
        drawn = draw(Domain(dtype.numpy()), (len(keys),), kind, self.rng)
        return dict(zip(keys, drawn.tolist(), strict=True))

    def _floats(self, domain: Domain, shape: Shape, kind: str, like: Array | None) -> Array:
        if kind != "varied" or like is None or not like.size or like.ndim != len(shape):
            return draw(domain, shape, "signed" if kind == "varied" else kind, self.rng)
        if domain.is_size:
            return _resized(like, shape)
        is_setting = like.size <= _SETTING_ELEMENTS
        noise = draw(domain, shape, "positive" if is_setting else "signed", self.rng)
        ordinary = like[np.abs(like) < 1e4].astype(np.float64)
        spread = float(ordinary.std()) if ordinary.size else 0.0
        return np.asarray(_resized(like, shape) + noise * (0.25 * (spread or 1)), domain.dtype)

    def _usual_integers(self, domain: Domain, shape: Shape, kind: str, like: Array | None) -> Array:
        if domain.table and domain.table > 1:
            return draw(domain, shape, "signed", self.rng)
        if like is not None and like.size:
            is_mask = like.ndim > 1 and like.max() == 1 and like.min() >= 0
            if not is_mask and like.ndim == len(shape):
                return _resized(like, shape)
        elif domain.table:
            return np.zeros(shape, domain.dtype)
        elif not shape and domain.landmarks:
            return np.asarray(domain.landmarks[0]).astype(domain.dtype)
        elif len(shape) < 2:
            return draw(replace(domain, is_size=True), shape, "signed", self.rng)
        mask = np.ones(shape, bool) if kind == "positive" else padded(shape, self.rng)
        return mask.astype(domain.dtype)


def _resized(array: Array, shape: Shape) -> Array:
    """Crop or repeat `array` along each axis."""
    for axis, size in enumerate(shape):
        array = np.take(array, np.arange(size), axis, mode="wrap")
    return array
