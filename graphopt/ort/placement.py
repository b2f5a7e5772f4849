"""The job that finds out where the nodes of a model really run."""

import json
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from graphopt.base.units import counted
from graphopt.ort.arrays import Stored
from graphopt.ort.devices import CPU_PROVIDER
from graphopt.ort.session import Backend, Program, Session

_KERNEL_EVENT = "_kernel_time"
_COPIES = ("MemcpyFromHost", "MemcpyToHost")


@dataclass(frozen=True)
class Placement:
    """The nodes that ran on the device, and those that fell back to the CPU, by operator.

    They are the nodes that ONNX Runtime ran, with those that it adds or expands others into.
    """

    device: dict[str, list[str]]
    cpu: dict[str, list[str]]

    def __str__(self) -> str:
        on_device, on_cpu = (sum(map(len, side.values())) for side in (self.device, self.cpu))
        operators = ", ".join(f"{len(names)} {operator}" for operator, names in self.cpu.items())
        fallback = f"{on_cpu} fell back to the CPU ({operators})" if on_cpu else "none on the CPU"
        return f"{counted(on_device, 'node')} ran on the device, and {fallback}"


def find_placement(program: Program, backend: Backend, feeds: Mapping[str, Stored]) -> Placement:
    """Profile one run. Unlike the provider's own account, that also covers bodies and plugins."""
    with tempfile.TemporaryDirectory() as folder:
        session = Session(program, replace(backend, profile=str(Path(folder, "profile"))))
        session.run(feeds)
        events = json.loads(session.finish_profile().read_bytes())
    ran = {
        (event["args"]["op_name"], event["name"].removesuffix(_KERNEL_EVENT)): event["args"]
        for event in events
        if event.get("cat") == "Node" and event["name"].endswith(_KERNEL_EVENT)
    }
    placement = Placement({}, {})
    for (operator, name), details in ran.items():
        if operator not in _COPIES:
            side = placement.cpu if details["provider"] == CPU_PROVIDER else placement.device
            side.setdefault(operator, []).append(name)
    return placement
