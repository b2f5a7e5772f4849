"""A whole model as the worker can run it: from its own file wherever that is possible."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from graphopt.check.definitions import Definition
from graphopt.check.fragment import Fragments
from graphopt.check.lab import Lab
from graphopt.check.traits import random_nodes
from graphopt.files import walk
from graphopt.files.save import save
from graphopt.graph.shapes import Shapes
from graphopt.ort.session import Program


class Runnable:
    def __init__(self, model: ir.Model, path: Path | None, lab: Lab) -> None:
        self.model, self.path, self.lab = model, path, lab
        self.nodes = [node for graph in walk.graphs(model) for node in graph]
        self.random = list(dict.fromkeys(random_nodes(self.nodes)))
        self.stand_ins = lab.definitions.stand_ins(model.graph)

    @cached_property
    def fragments(self) -> Fragments:
        return Fragments(self.model, Shapes(self.model), self.lab)

    def program(
        self, seeds: Mapping[ir.Node, int], spelled: Mapping[ir.Node, Definition] | None = None
    ) -> Program:
        """The model with the `spelled` definitions in place of kernels; by default, stand-ins."""
        if spelled := self.stand_ins if spelled is None else spelled:
            return self.fragments.whole(spelled, {node: seeds[node] for node in self.random})
        path = self.path
        if self.random or path is None:
            self._save_seeded(seeds, path := self.lab.scratch.file(".onnx"))
        return Program(str(path), random=bool(self.random))

    def _save_seeded(self, seeds: Mapping[ir.Node, int], path: Path) -> None:
        unseeded = [node for node in self.random if "seed" not in node.attributes]
        for node in unseeded:
            make = ir.AttrInt64 if node.op_type == "Dropout" else ir.AttrFloat32
            node.attributes["seed"] = make("seed", seeds[node])
        try:
            save(self.model, path)
        finally:
            for node in unseeded:
                del node.attributes["seed"]
