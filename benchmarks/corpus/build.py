"""Build the corpus: real models, as their exporters write them.

    python -m benchmarks.corpus.build DIR [NAME ...]

Writes DIR/NAME.onnx and DIR/NAME.npz (one realistic input set), and skips what is there already.
"""

import argparse
from pathlib import Path

import numpy as np

from . import deployed, further, reference

MODELS = {build.__name__: build for build in [*reference.MODELS, *further.MODELS, *deployed.MODELS]}
ON_REQUEST = {"large_decoder": deployed.large_decoder}


def main() -> None:
    known = MODELS | ON_REQUEST
    parser = argparse.ArgumentParser(description="Build the benchmark corpus.")
    parser.add_argument("folder", metavar="DIR", type=Path)
    parser.add_argument("names", metavar="NAME", nargs="*", help=", ".join(known))
    args = parser.parse_args()
    if unknown := sorted(set(args.names) - set(known)):
        parser.error(f"unknown model: {', '.join(unknown)}")
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.names or MODELS:
        inputs = args.folder / f"{name}.npz"
        if not inputs.exists():
            np.savez(inputs, **known[name](args.folder / f"{name}.onnx"))
        print("ready:", name, flush=True)


if __name__ == "__main__":
    main()
