"""The operators of `ai.onnx.ml`, where the onnx package infers no rank for them."""

import math

import onnx_ir as ir

from graphopt.graph.shapes.facts import Facts
from graphopt.graph.shapes.operators.call import Call, known, rule
from graphopt.graph.shapes.size import Dim

_ML = "ai.onnx.ml"
_FLOAT, _INT64, _STRING = ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.STRING


@rule("Normalizer Scaler", _ML)
def rescaled(call: Call) -> Facts:
    return Facts(_FLOAT, call.input(0).shape)


@rule("Binarizer Imputer", _ML)
def replaced(call: Call) -> Facts:
    return call.result(call.input(0).shape)


@rule("LinearRegressor SVMRegressor TreeEnsembleRegressor", _ML)
def regressor(call: Call) -> Facts:
    targets = call.attribute("n_targets") or call.attribute("targets", 1)
    return Facts(_FLOAT, (_rows(call), targets))


@rule("LinearClassifier SVMClassifier TreeEnsembleClassifier", _ML)
def classifier(call: Call) -> list[Facts]:
    """How many scores there are depends on the kernel: one for each class, or for each pair."""
    labels = _STRING if call.attribute("classlabels_strings") else _INT64
    return [Facts(labels, (_rows(call),)), call.result([_rows(call), None], dtype=_FLOAT)]


@rule("FeatureVectorizer", _ML)
def feature_vectorizer(call: Call) -> Facts:
    return Facts(_FLOAT, (_rows(call), sum(known(call.attribute("inputdimensions")))))


@rule("ArrayFeatureExtractor", _ML)
def array_feature_extractor(call: Call) -> Facts:
    """ONNX Runtime makes a row of a vector."""
    return call.result([*(call.shape(0)[:-1] or [1]), math.prod(call.shape(1))])


@rule("DictVectorizer", _ML)
def dict_vectorizer(call: Call) -> Facts:
    keys = call.attribute("string_vocabulary") or known(call.attribute("int64_vocabulary"))
    return Facts(call.node.outputs[0].dtype, (1, len(keys)))


def _rows(call: Call) -> Dim:
    """A vector is a single row."""
    shape = call.shape(0)
    return shape[0] if len(shape) > 1 else 1
