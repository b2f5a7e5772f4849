"""Whether text models are served right: classifiers skip padding, and decoders keep their tokens.

python -m benchmarks.served FOLDER ...

Each folder is an export of Optimum, as from `corpus/architectures.py` or `corpus/hub.py`. Those of
other kinds of model are passed over. The exit code is 1 if a decoder's tokens change.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime as ort

import graphopt

from .precision import session
from .tables import print_setting, print_table, progress

STEPS, LENGTHS = 24, (13, 4, 9)


def padding(path: Path) -> str:
    report = graphopt.optimize(path, target="ort-cpu", strict=True).report
    if any(each.pass_name == "skip-padding" and each.committed for each in report.rewrites):
        return "the padding is skipped"
    hints = [hint.message for hint in report.hints if "padd" in hint.message]
    return hints[0] if hints else "**the padding stays, and no reason is given**"


def greedy(model: ort.InferenceSession, lengths: tuple[int, ...]) -> np.ndarray:
    """The tokens after prompts of these lengths, which are padded on the left."""
    mask = (np.arange(max(lengths))[::-1] < np.array(lengths)[:, None]).astype(np.int64)
    ids = np.random.default_rng(0).integers(3, 300, mask.shape) * mask
    pasts = [each for each in model.get_inputs() if each.name.startswith("past")]
    caches = {
        each.name: np.zeros([len(ids), each.shape[1], 0, each.shape[3]], np.float32)
        for each in pasts
    }
    tokens = []
    for _ in range(STEPS):
        positions = (mask.cumsum(1) - 1).clip(0)[:, -ids.shape[1] :]
        feeds = {"input_ids": ids, "attention_mask": mask, "position_ids": positions, **caches}
        logits, *presents = model.run(None, {x.name: feeds[x.name] for x in model.get_inputs()})
        ids, mask = logits[:, -1:].argmax(-1), np.pad(mask, ((0, 0), (0, 1)), constant_values=1)
        caches = dict(zip(caches, presents, strict=True))
        tokens.append(ids)
    return np.concatenate(tokens, axis=1)


def generation(path: Path, original: ort.InferenceSession) -> str:
    result = graphopt.optimize(path, target="ort-cpu", for_generation=True, strict=True)
    with tempfile.TemporaryDirectory() as folder:
        result.save(output := Path(folder, path.name))
        model = session(output)
        pairs = ((greedy(original, each), greedy(model, each)) for each in (LENGTHS[:1], LENGTHS))
        is_same = all(np.array_equal(*pair) for pair in pairs)
    in_place = sum(n for name, n in result.report.after.operators.items() if "GroupQuery" in name)
    return f"{'the same tokens' if is_same else '**other tokens**'}; {in_place} caches in place"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", metavar="FOLDER", nargs="+", type=Path)
    rows = []
    for path in filter(Path.exists, (each / "model.onnx" for each in parser.parse_args().folders)):
        original = session(path)
        names = [each.name for each in original.get_inputs()]
        if "input_ids" in names:
            has_cache = any(name.startswith("past") for name in names)
            rows.append(
                [path.parent.name, generation(path, original) if has_cache else padding(path)]
            )
            progress(": ".join(rows[-1]))
    print_setting(["graphopt"])
    print_table("Under ort-cpu", ["Model", "Result"], rows)
    return int(any("other tokens" in result for _, result in rows))


if __name__ == "__main__":
    sys.exit(main())
