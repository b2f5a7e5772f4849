"""The built corpus, as the benchmarks select and read it."""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

Feeds = dict[str, np.ndarray]

REFERENCE = [
    "ddpm_unet",
    "minilm",
    "piper_tts",
    "ppocr_det",
    "ppocr_rec",
    "resnet50",
    "silero_vad",
    "smollm2",
    "vit_base",
]


@dataclass(frozen=True)
class CorpusModel:
    path: Path

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def inputs(self) -> Path:
        return self.path.with_suffix(".npz")

    @property
    def other_inputs(self) -> Path:
        return self.path.with_suffix(".other.npz")


def add_corpus_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("corpus", metavar="DIR", type=Path, help="the built corpus")
    parser.add_argument(
        "--models",
        metavar="A,B",
        help='names, or "reference" or "further" for a group (default: all in DIR)',
    )
    parser.add_argument("--keep", metavar="DIR", type=Path, help="keep the optimized models here")


def selected_models(parser: argparse.ArgumentParser, args: argparse.Namespace) -> list[CorpusModel]:
    """The models that the arguments name, with the reference group first."""
    built = sorted(path.stem for path in args.corpus.glob("*.onnx"))
    if not built:
        parser.error(f"no models in {args.corpus}; run python -m benchmarks.corpus.build first")
    groups = {
        "reference": [name for name in built if name in REFERENCE],
        "further": [name for name in built if name not in REFERENCE],
    }
    asked = args.models.split(",") if args.models else list(groups)
    names = [name for word in asked for name in groups.get(word, [word])]
    if missing := [name for name in names if name not in built]:
        parser.error(f"not in {args.corpus}: {', '.join(missing)}")
    return [CorpusModel(args.corpus / f"{name}.onnx") for name in names]


def read_feeds(path: Path) -> Feeds:
    with np.load(path) as archive:
        return dict(archive)


def model_files(path: Path) -> list[Path]:
    """The model and its external data, which every tool here names MODEL.data."""
    data = path.with_name(f"{path.name}.data")
    return [path, data] if data.exists() else [path]


def model_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in model_files(path))


def count_nodes(path: Path) -> int:
    """The nodes of the model, its subgraphs and its functions, other than Constant nodes."""
    model = onnx.load(path, load_external_data=False)
    bodies = [model.graph, *model.functions]
    return sum(node.op_type != "Constant" for body in bodies for node in _all_nodes(body))


def _all_nodes(body: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
    for node in body.node:
        yield node
        for attribute in node.attribute:
            for graph in [attribute.g, *attribute.graphs]:
                yield from _all_nodes(graph)
