"""SmolLM2 in 4 bits under `--for-generation`, beside what ONNX Runtime GenAI's builder makes of it.

python -m benchmarks.generation DIR --genai PYTHON [--threads 1,2] [--keep DIR [--reuse]]

DIR is the corpus, with the folder smollm2. PYTHON has onnxruntime-genai, torch and transformers.
GenAI serves both results. Accuracy comes from plain ONNX Runtime runs, on text that neither saw.
"""

import argparse
import json
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime as ort

from .models import Feeds, read_feeds
from .precision import log_softmax, session
from .process import measure
from .tables import print_setting, print_table, progress
from .tools import graphopt_command, integers, output_folder

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAGS = ["--target", "ort-cpu", "--for-generation", "--int4", "--max-kl", "logits=0.1"]
PROMPT, TEXTS = 64, 16


def built(args: argparse.Namespace, folder: Path) -> list[Path]:
    theirs, ours = folder / "builder", folder / "graphopt"
    builder = [args.genai, "-m", "onnxruntime_genai.models.builder", "-m", REPOSITORY, "-o", theirs]
    builder += ["-p", "int4", "-e", "cpu", "-c", folder / "cache"]
    samples = ["--calibration", args.corpus / "smollm2_cache.calibration"]
    commands = {
        theirs: [*builder, "--extra_options", "hf_token=false"],
        ours: graphopt_command(args.corpus / "smollm2", ours, *FLAGS, *samples),
    }
    for result, command in commands.items():
        if not (args.reuse and result.exists()):
            progress(f"{result.name}: built in {measure(command, 1800).seconds:.0f} s")
    return list(commands)


def next_token_logits(model: ort.InferenceSession, text: Feeds) -> np.ndarray:
    """After a prompt, the rest of the text is fed token by token, on the model's own cache."""
    names = [each.name.replace("present", "past_key_values") for each in model.get_outputs()]
    feeds, found, start = dict(text), [], 0
    for end in range(PROMPT, text["input_ids"].shape[1] + 1):
        feeds |= {name: text[name][:, start:end] for name in ("input_ids", "position_ids")}
        feeds["attention_mask"], start = text["attention_mask"][:, :end], end
        outputs = model.run(None, {each.name: feeds[each.name] for each in model.get_inputs()})
        feeds |= zip(names, outputs, strict=True)
        found.append(feeds["logits"][0, -1])
    return np.array(found)


def accuracy(corpus: Path, folders: list[Path]) -> list[list[str]]:
    files = sorted((corpus / "smollm2_cache.evaluation").glob("*.npz"))[:TEXTS]
    texts, original = list(map(read_feeds, files)), session(corpus / "smollm2" / "model.onnx")
    exact = [original.run(["logits"], text)[0][0, PROMPT - 1 :] for text in texts]
    p, columns = log_softmax(np.concatenate(exact)), []
    for folder in folders:
        model = session(folder / "model.onnx")
        q = log_softmax(np.concatenate([next_token_logits(model, text) for text in texts]))
        size = sum(file.stat().st_size for file in folder.glob("model.onnx*"))
        divergence, same = (np.exp(p) * (p - q)).sum(1).mean(), np.mean(p.argmax(1) == q.argmax(1))
        columns.append([f"{size / 1e6:.0f}", f"{divergence:.3f}", f"{same:.0%}"])
    titles = ["MB", "KL divergence, nats", "The same likeliest token"]
    return [[*row, ""] for row in zip(titles, *columns, strict=True)]


def speed(args: argparse.Namespace, folders: list[Path], threads: int) -> list[list[str]]:
    script, lengths = Path(__file__).with_name("in_genai.py"), ",".join(map(str, args.lengths))
    command = [args.genai, "-P", script, str(threads), lengths, str(args.rounds), *folders]
    seconds = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return [
        [
            f"{title} after {length}, {threads} thread{'s' * (threads > 1)}, ms",
            *(f"{each[at] * 1000:.{at + 1}f}" for each in (theirs, ours)),
            f"{theirs[at] / ours[at]:.2f}x",
        ]
        for at, title in ((1, "Each token"), (0, "First token"))
        for length, (theirs, ours) in seconds.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", metavar="DIR", type=Path)
    parser.add_argument("--genai", metavar="PYTHON", required=True)
    parser.add_argument("--keep", metavar="DIR", type=Path, help="keep the results here")
    parser.add_argument("--reuse", action="store_true", help="take what an earlier --keep left")
    parser.add_argument("--threads", metavar="N,M", type=integers, default=[1, 2])
    parser.add_argument("--lengths", metavar="N,M", type=integers, default=[32, 512, 2000])
    parser.add_argument("--rounds", metavar="N", type=int, default=3)
    parser.add_argument("--speed-only", action="store_true")
    args = parser.parse_args()
    with output_folder(args.keep) as folder:
        folders = built(args, folder)
        rows = [] if args.speed_only else accuracy(args.corpus, folders)
        rows += [row for threads in args.threads for row in speed(args, folders, threads)]
    print_setting(["graphopt"])
    print_table("SmolLM2-135M in 4 bits", ["", "GenAI's builder", "graphopt", "Speed-up"], rows)


if __name__ == "__main__":
    main()
