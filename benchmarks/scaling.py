"""How graphopt's time and memory grow with the number of nodes.

python -m benchmarks.scaling [--nodes 1000,10000] [--kinds chain,bodies] [--peer onnxsim]
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from .models import count_nodes
from .peers import PEERS
from .process import measure
from .tables import print_setting, print_table, progress
from .tools import graphopt_command, integers, output_folder, peer_command

CHANNELS = 4


class ResidualChain:
    """Residual blocks with something for each kind of pass, and weights that all differ."""

    def __init__(self, node_count: int) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []
        self.rng = np.random.default_rng(0)
        self.output, self.count = "x", 0
        while self.count < node_count:
            self.output = self.block(self.output)

    def op(self, op_type: str, *inputs: str, **attributes: object) -> str:
        name, self.count = f"v{self.count}", self.count + 1
        self.nodes.append(helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def constant(self, array: object) -> str:
        name = f"w{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def weight(self, low: float, high: float, *shape: int) -> str:
        return self.constant(self.rng.uniform(low, high, shape).astype(np.float32))

    def block(self, x: str) -> str:
        conv = self.op("Conv", x, self.weight(-0.1, 0.1, CHANNELS, CHANNELS, 3, 3), pads=[1] * 4)
        statistics = [self.weight(0.5, 1.5, CHANNELS) for _ in range(4)]
        active = self.op("Relu", self.op("BatchNormalization", conv, *statistics))
        sizes = self.op("Shape", active)
        batch = self.op("Gather", sizes, self.constant(np.int64(0)))
        batch = self.op("Unsqueeze", batch, self.constant(np.int64([0])))
        flat_shape = self.op("Concat", batch, self.constant(np.int64([CHANNELS, -1])), axis=0)
        rows = self.op("Transpose", self.op("Reshape", active, flat_shape), perm=[0, 2, 1])
        columns = self.op("Transpose", self.op("Tanh", rows), perm=[0, 2, 1])
        image = self.op("Identity", self.op("Reshape", columns, sizes))
        half = self.op("Sqrt", self.constant(np.float32(0.25)))
        return self.op("Add", self.op("Mul", x, half), image)

    def save(self, path: Path) -> None:
        shapes = {"x": ["batch", CHANNELS, "height", "width"], self.output: [None] * 4}
        x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in shapes.items())
        graph = helper.make_graph(self.nodes, "chain", [x], [y], self.weights)
        opset = helper.make_opsetid("", 17)
        onnx.save(helper.make_model(graph, opset_imports=[opset], ir_version=8), path)


class FanOut(ResidualChain):
    """Every block reads the input, and the largest of their results is kept."""

    def block(self, x: str) -> str:
        scaled = self.op("Mul", self.op("Identity", "x"), self.weight(0.5, 1.5, CHANNELS, 1, 1))
        return self.op("Max", x, self.op("Tanh", scaled))


class ConcatChain(ResidualChain):
    """Each Concat appends to the one before."""

    def block(self, x: str) -> str:
        return self.op("Concat", x, self.op("Mul", "x", self.weight(0.5, 1.5)), axis=2)


class Bodies(ResidualChain):
    """One If after another, with something to remove in each branch."""

    def block(self, x: str) -> str:
        flag = self.op("Greater", self.op("ReduceMax", x, keepdims=0), self.weight(0.1, 0.9))
        branches = {}
        for name, activation in (("then_branch", "Tanh"), ("else_branch", "Sigmoid")):
            outer, self.nodes = self.nodes, []
            result = self.op("Identity", self.op(activation, self.op("Neg", self.op("Neg", x))))
            port = helper.make_tensor_value_info(result, TensorProto.FLOAT, None)
            branches[name], self.nodes = helper.make_graph(self.nodes, name, [], [port]), outer
        return self.op("If", flag, **branches)


KINDS = {"chain": ResidualChain, "fan-out": FanOut, "concat": ConcatChain, "bodies": Bodies}


def run(tool: str, kind: str, node_count: int, folder: Path) -> tuple[int, int, float, int]:
    source, output, inputs = (folder / name for name in ("in.onnx", "out.onnx", "in.npz"))
    KINDS[kind](node_count).save(source)
    np.savez(inputs, x=np.random.default_rng(0).standard_normal((1, CHANNELS, 8, 6), np.float32))
    if tool == "graphopt":
        cost = measure(graphopt_command(source, output, "--inputs", inputs))
    else:
        cost = measure(peer_command(tool, source, output))
    progress(f"{tool}: {kind} of {node_count} nodes, {cost.seconds:.1f} s")
    return count_nodes(source), count_nodes(output), cost.seconds, cost.peak_bytes // 10**6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--nodes",
        metavar="N,M",
        type=integers,
        default=[1_000, 10_000],
    )
    parser.add_argument("--kinds", metavar="A,B", default=",".join(KINDS), help=", ".join(KINDS))
    parser.add_argument("--peer", choices=PEERS, help="measure this tool as well")
    args = parser.parse_args()
    tools = ["graphopt", args.peer] if args.peer else ["graphopt"]
    rows = []
    with output_folder(None) as folder:
        for tool, kind in itertools.product(tools, args.kinds.split(",")):
            runs = [run(tool, kind, count, folder) for count in args.nodes]
            first_seconds = runs[0][2]
            for before, after, seconds, megabytes in runs:
                growth = f"{seconds / first_seconds:.1f}x"
                rows.append([tool, kind, before, after, f"{seconds:.1f}", growth, megabytes])
    print_setting(tools)
    print_table("Scaling", ["Tool", "Kind", "Nodes", "Left", "Seconds", "Growth", "Peak MB"], rows)


if __name__ == "__main__":
    main()
