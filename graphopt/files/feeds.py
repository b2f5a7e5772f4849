"""Fits one sample to a model's inputs: harmless slips are corrected, and others are explained."""

import itertools
from collections.abc import Mapping
from contextlib import suppress
from functools import reduce
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
import onnx_ir as ir

from graphopt.base.errors import InputError
from graphopt.base.spelling import unknown
from graphopt.files.ports import describe, fits, required_inputs

Feeds = dict[str, Any]
"""One sample by input name: arrays, lists for sequences, dicts for maps, None for no optional."""

FORMER_NAME, FROM_FORMER = "graphopt.former_name", "graphopt.from_former"
"""Keys in an edited input's `meta`: its name in the file, and the functions that in turn bring an
array from its form in the file to its present one."""

_UNNAMED = "arr_0"  # numpy.savez's key for an array passed without a name


def fit_feeds(sample: Any, model: ir.Model) -> Feeds:
    """`sample` with the names, order and types of the model's inputs."""
    inputs = {value.name or "": value for value in model.graph.inputs}
    required = [
        value for value in required_inputs(model) if not isinstance(value.type, ir.OptionalType)
    ]
    if isinstance(sample, Mapping) and list(sample) == [_UNNAMED] and _UNNAMED not in inputs:
        sample = sample[_UNNAMED]
    if not isinstance(sample, Mapping):
        if len(required) != 1:
            raise InputError(
                f"an array without a name cannot feed the inputs {', '.join(inputs)}; "
                "name each, as in numpy.savez(path, NAME=array)"
            )
        sample = {required[0].name: sample}
    if not inputs.keys() >= sample.keys():
        sample = _with_sequences(sample, model)
        current = {value.meta.get(FORMER_NAME): name for name, value in inputs.items()}
        sample = {current.get(name, name): content for name, content in sample.items()}
    for name in sample:
        if name not in inputs:
            raise InputError(unknown("input", str(name), inputs))
    missing = [f"'{v.name}' ({describe(v)})" for v in required if v.name not in sample]
    if missing:
        raise InputError(f"there is no value for input {', '.join(missing)}; add it")
    return {
        name: _fit(sample[name], value, value.type)
        for name, value in inputs.items()
        if name in sample
    }


def _with_sequences(sample: Mapping[Any, Any], model: ir.Model) -> dict[Any, Any]:
    """An archive holds the items of a sequence as NAME.0, NAME.1 and so on."""
    found = dict(sample)
    for value in model.graph.inputs:
        if isinstance(value.type, ir.SequenceType):
            keys = (f"{value.name}.{number}" for number in itertools.count())
            for key in itertools.takewhile(sample.__contains__, keys):
                found.setdefault(value.name, []).append(found.pop(key))
    return found


def _fit(content: Any, value: ir.Value, declared: Any) -> Any:
    if isinstance(declared, ir.OptionalType):
        return None if content is None else _fit(content, value, declared.elem_type)
    if isinstance(declared, ir.SequenceType):
        if not isinstance(content, list | tuple) and np.ndim(content) == 0:
            raise InputError(f"input '{value.name}' is a sequence; give a list of arrays")
        return [_fit(item, value, declared.elem_type) for item in content]
    if not isinstance(declared, ir.TensorType):
        return content
    array = _as_array(_in_form_of(value, content), value, declared.dtype)
    if isinstance(value.type, ir.TensorType) and not fits(value, array.shape):
        lacks_batch = fits(value, (1, *array.shape))
        raise InputError(
            f"input '{value.name}' has shape {list(array.shape)}, but the model takes "
            f"{describe(value)}; {'add the batch axis' if lacks_batch else 'give it that shape'}"
        )
    return array


def _in_form_of(value: ir.Value, content: Any) -> Any:
    """A sample may have the form that the input had in the file, or any that it was given since."""
    steps = value.meta.get(FROM_FORMER, ())
    for first in range(len(steps)):
        with suppress(ValueError, TypeError):
            array = reduce(lambda x, step: step(x), steps[first:], np.asarray(content))
            if fits(value, array.shape):
                return array
    return content


def unstacked(sample: Any, model: ir.Model, by_item: bool) -> list[Any]:
    """The samples that lie along the first axis of every array, if they fit the model."""
    arrays = dict(sample) if isinstance(sample, Mapping) else {_UNNAMED: sample}
    counts = {len(x) if isinstance(x, np.ndarray) and x.ndim else 0 for x in arrays.values()}

    def fit(candidate: Any) -> bool:
        with suppress(InputError):
            return bool(fit_feeds(candidate, model))
        return False

    if len(counts) != 1 or not (count := min(counts)):
        return []
    if (is_batch := fit(arrays)) and not by_item:
        return []
    firsts = (value.shape[0] for value in required_inputs(model) if value.shape)
    size = max((dim for dim in firsts if isinstance(dim, int)), default=1) or 1
    is_declared = all(value.shape is not None for value in required_inputs(model))
    batches: list[Any] = [slice(at, at + size) for at in range(0, count - size + 1, size)]
    for parts in (batches, *([] if is_batch else [range(count)])):
        samples = [{name: x[part, ...] for name, x in arrays.items()} for part in parts]
        if samples and is_declared and fit(samples[0]):
            return samples
    return []


def _as_array(content: Any, value: ir.Value, dtype: ir.DataType) -> npt.NDArray[Any]:
    if isinstance(content, onnx.TensorProto):
        content = onnx.numpy_helper.to_array(content)
    try:
        array = np.asarray(content)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"input '{value.name}' is not an array ({error}); pass one") from error
    if not hasattr(content, "dtype") and array.dtype.kind == "i" and dtype.is_floating_point():
        array = array.astype(np.float64)  # in a plain list, 1 is as good as 1.0
    converted = _as_strings(array) if dtype == ir.DataType.STRING else _as_numbers(array, dtype)
    if converted is None:
        raise InputError(
            f"input '{value.name}' holds {array.dtype.name} values that do not fit the model's "
            f"{describe(value)}; convert it with astype if that is what you mean"
        )
    return converted


def _as_strings(array: npt.NDArray[Any]) -> npt.NDArray[Any] | None:
    items = array.ravel().tolist()
    if not all(isinstance(item, str | bytes) for item in items):
        return None
    texts = [item.decode(errors="replace") if isinstance(item, bytes) else item for item in items]
    return np.array(texts, dtype=object).reshape(array.shape)


def _as_numbers(array: npt.NDArray[Any], dtype: ir.DataType) -> npt.NDArray[Any] | None:
    """`array` as `dtype`, if nothing is lost by that beyond a float's precision."""
    wanted = dtype.numpy()
    if array.dtype == np.dtype(f"V{wanted.itemsize}") and wanted.isbuiltin != 1:
        array = array.view(wanted)  # how an .npz stores bfloat16 and its kin
    if array.dtype == wanted:
        return np.asarray(array, order="C")
    with np.errstate(all="ignore"):
        if array.dtype.kind == "f" and dtype.is_floating_point():
            converted = array.astype(wanted, order="C")
            return converted if np.array_equal(np.isfinite(converted), np.isfinite(array)) else None
        if array.dtype.kind in "biu" and (dtype.is_integer() or dtype == ir.DataType.BOOL):
            converted = array.astype(wanted, order="C")
            return converted if np.array_equal(converted, array) else None
    if array.dtype.kind == wanted.kind == "c" or array.size == 0:
        return np.zeros(array.shape, wanted) if array.size == 0 else array.astype(wanted, order="C")
    return None
