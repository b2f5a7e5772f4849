"""The driver of the runtime `tract`. It may import only NumPy and that runtime."""

from functools import lru_cache
from importlib.metadata import version as installed

import tract


def version():
    return installed("tract")


def load(path, settings):
    model = tract.onnx().load(path)
    names = [model.input_name(at) for at in range(model.input_count())]

    @lru_cache(maxsize=1)
    def runnable(facts):
        """tract plans for the sizes and types that it is told."""
        model = tract.onnx().load(path)
        for at, fact in enumerate(facts):
            model.set_input_fact(at, fact)
        for at in range(model.output_count()):
            model.set_output_fact(at, None)
        return model.into_model().into_runnable()

    def run(feeds):
        arrays = [feeds[name] for name in names]
        return [each.to_numpy() for each in runnable(tuple(map(_fact, arrays))).run(arrays)]

    return run


def _fact(array):
    kind = "bool" if array.dtype == bool else f"{array.dtype.kind}{8 * array.itemsize}"
    return ",".join([*map(str, array.shape), kind])
