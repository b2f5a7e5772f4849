"""Time and peak memory on a model that is far past protobuf's 2 GB.

python -m benchmarks.large_model [--gigabytes 5] [--folder DIR]
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from .process import measure
from .tables import print_setting, print_table, progress
from .tools import graphopt_command

WIDTH = 4096
LAYER_BYTES = 4 * WIDTH * WIDTH


def build(path: Path, layers: int, *, batch_norm: bool) -> None:
    """A stack of dense layers. Folding a BatchNormalization gives its layer a new weight."""
    rng = np.random.default_rng(0)
    nodes, weights = [], []

    def op(op_type: str, *inputs: str) -> str:
        nodes.append(helper.make_node(op_type, inputs, [f"v{len(nodes)}"]))
        return nodes[-1].output[0]

    def vector() -> str:
        values = rng.uniform(0.5, 1.5, WIDTH).astype(np.float32)
        weights.append(numpy_helper.from_array(values, f"w{len(weights)}"))
        return weights[-1].name

    def matrix() -> str:
        weight = TensorProto(name=f"w{len(weights)}", dims=[WIDTH, WIDTH])
        weight.data_type, weight.data_location = TensorProto.FLOAT, TensorProto.EXTERNAL
        for key, value in ("location", data_name), ("offset", data.tell()), ("length", LAYER_BYTES):
            weight.external_data.add(key=key, value=str(value))
        ((rng.random((WIDTH, WIDTH), np.float32) - 0.5) * (2 / WIDTH**0.5)).tofile(data)
        weights.append(weight)
        return weight.name

    value, data_name = "x", f"{path.name}.data"
    with path.with_name(data_name).open("wb") as data:
        for _ in range(layers):
            value = op("Identity", op("MatMul", value, matrix()))
            if batch_norm:
                value = op("BatchNormalization", value, *(vector() for _ in range(4)))
            else:
                value = op("Add", value, vector())
            value = op("Tanh", value)
    x, y = (helper.make_tensor_value_info(name, 1, ["batch", WIDTH]) for name in ("x", value))
    graph = helper.make_graph(nodes, "dense", [x], [y], weights)
    opset = helper.make_opsetid("", 17)
    path.write_bytes(
        helper.make_model(graph, opset_imports=[opset], ir_version=8).SerializeToString()
    )


def run(layers: int, folder: Path, *, batch_norm: bool) -> list[object]:
    source, output, report = (folder / name for name in ("in.onnx", "out.onnx", "report.json"))
    build(source, layers, batch_norm=batch_norm)
    cost = measure(graphopt_command(source, output, "--report", report), 3600)
    onnx.checker.check_model(output)
    found = json.loads(report.read_text())
    verdicts = [entry["verdict"] for entry in found["rewrites"]]
    size = layers * LAYER_BYTES
    return [
        "every weight rewritten" if batch_norm else "weights unchanged",
        f"{size / 1e9:.2f}",
        f"{verdicts.count('verified')} of {len(verdicts)}",
        found["model_check"]["verdict"],
        f"{cost.seconds:.0f}",
        f"{cost.peak_bytes / 1e9:.2f}",
        f"{cost.peak_bytes / size:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=5)
    parser.add_argument("--folder", help="where to work; needs three times the model's size")
    args = parser.parse_args()
    rows = []
    for batch_norm in (True, False):
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            layers = round(args.gigabytes * 1e9 / LAYER_BYTES)
            rows.append(run(layers, Path(folder), batch_norm=batch_norm))
            progress(" | ".join(map(str, rows[-1])))
    print_setting(["graphopt"])
    header = ["Model", "GB", "Verified", "Whole model", "Seconds", "Peak GB", "Peak / size"]
    print_table("A large model", header, rows)


if __name__ == "__main__":
    main()
