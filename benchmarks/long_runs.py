"""The runs that take longest, each beside the one that it is measured against.

python -m benchmarks.long_runs DIR HUB [NAME ...] [--baseline PROGRAM]

DIR is the corpus. HUB has the models of `corpus/hub.py`, and HUB/raw the data of `corpus/raw.py`.
`large` needs `python -m benchmarks.corpus.build DIR large_decoder`.
"""

import argparse
import tempfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from .models import model_bytes
from .process import Cost, measure
from .tables import print_setting, print_table, progress
from .tools import graphopt_command

Row = tuple[str, float, str, float]


class Runs:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self._corpus, self._hub, self._baseline = args.corpus, args.hub, args.baseline
        self._folder = folder

    def cost(self, source: Path, *flags: object, program: Path | None = None) -> Cost:
        """Runs of one source share their cache."""
        output, cache = self._folder / source.name, self._folder / f"{source.name}.cache"
        command = graphopt_command(source, output, "--no-bench", *flags, program=program)
        cost = measure(command, 3600, cache)
        progress(f"{source.name} {' '.join(map(str, flags))}: {cost}")
        return cost

    def seconds(self, source: Path, *flags: object) -> float:
        return self.cost(source, *flags).seconds

    def int4(self, name: str, nats: float, program: Path | None = None) -> Cost:
        flags = ["--target", "ort-cpu", "--int4", "--max-kl", f"logits={nats}"]
        flags += ["--calibration", self._corpus / "smollm2_cache.calibration"]
        return self.cost(self._corpus / f"{name}.onnx", *flags, program=program)

    @cached_property
    def _first_int4(self) -> float:
        return self.int4("smollm2_cache", 0.07).seconds

    def plain(self) -> Iterator[Row]:
        vit = "vit_base", self.seconds(self._corpus / "vit_base.onnx")
        for target in ("portable", "ort-cpu"):
            yield (
                f"Kokoro, {target}",
                self.seconds(self._hub / "kokoro.onnx", "--target", target),
                *vit,
            )
        yield (
            "minilm, int8 weights",
            self.seconds(self._corpus / "minilm.onnx", "--int8", "weights"),
            *vit,
        )

    def detr(self) -> Iterator[Row]:
        given = [self._hub / "detr", "--target", "ort-cpu", "--int8", "auto"]
        given += ["--calibration", self._hub / "raw/calibration/photos"]
        first = self.seconds(*given)
        yield "DETR, int8 at 23 dB", self.seconds(*given, "--min-sqnr", 23), "20 dB before", first

    def smollm2(self) -> Iterator[Row]:
        first, second = self._first_int4, self.int4("smollm2_cache", 0.04).seconds
        yield "SmolLM2, int4 at 0.04 nats", second, "0.07 before", first
        if self._baseline:
            other = self.int4("smollm2_cache", 0.07, self._baseline).seconds
            yield "SmolLM2, int4 at 0.07 nats", first, "the baseline", other

    def large(self) -> Iterator[Row]:
        """Its budget is so tight that the whole search runs, as it does for SmolLM2."""
        small, cost = self._first_int4, self.int4("large_decoder", 0.01)
        size = model_bytes(self._corpus / "large_decoder.onnx")
        yield "large_decoder, int4 at 0.01 nats", cost.seconds, "SmolLM2", small
        yield "The same, peak GB", cost.peak_bytes / 1e9, "its size", size / 1e9


def main() -> None:
    names = ["plain", "detr", "smollm2", "large"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", metavar="DIR", type=Path)
    parser.add_argument("hub", metavar="HUB", type=Path)
    parser.add_argument("names", metavar="NAME", nargs="*", help=", ".join(names))
    parser.add_argument("--baseline", metavar="PROGRAM", type=Path, help="another graphopt to run")
    args = parser.parse_args()
    if unknown := sorted(set(args.names) - set(names)):
        parser.error(f"unknown: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as folder:
        runs = Runs(args, Path(folder))
        found = [row for name in args.names or names for row in getattr(runs, name)()]
    rows = (
        [run, f"{own:.1f}", peer, f"{other:.1f}", f"{own / other:.2f}"]
        for run, own, peer, other in found
    )
    print_setting(["graphopt"])
    print_table(
        "Wall time in seconds, and memory", ["Run", "Figure", "Beside", "Figure", "Ratio"], rows
    )


if __name__ == "__main__":
    main()
