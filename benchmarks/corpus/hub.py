"""Export models of the Hugging Face hub as folders, as a user of Optimum does.

    python benchmarks/corpus/hub.py DIR [NAME ...]

Writes DIR/NAME/, and skips what is there already. It needs an environment of its own, with
`requirements-hub.txt`, since Optimum holds transformers at an older version than the other models
use.
"""

import argparse
import shutil
from pathlib import Path

from huggingface_hub import hf_hub_download
from optimum.exporters.onnx import main_export

MODELS = {
    "reranker": ("cross-encoder/ms-marco-MiniLM-L6-v2", "text-classification"),
    "detr": ("facebook/detr-resnet-50", "object-detection"),
    "distilgpt2": ("distilbert/distilgpt2", "text-generation-with-past"),
    "gpt2": ("openai-community/gpt2", "text-generation-with-past"),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "text-generation-with-past"),
    "flan-t5-small": ("google/flan-t5-small", "text2text-generation-with-past"),
    "whisper-tiny": ("openai/whisper-tiny", "automatic-speech-recognition-with-past"),
}
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"


def main() -> None:
    parser = argparse.ArgumentParser(description="Export hub models with Optimum.")
    parser.add_argument("folder", metavar="DIR", type=Path)
    parser.add_argument("names", metavar="NAME", nargs="*", help=", ".join(MODELS))
    args = parser.parse_args()
    if unknown := sorted(set(args.names) - set(MODELS)):
        parser.error(f"unknown model: {', '.join(unknown)}")
    for name in args.names or MODELS:
        if not (args.folder / name).exists():
            repository, task = MODELS[name]
            main_export(repository, args.folder / f"{name}.part", task=task, do_validation=False)
            (args.folder / f"{name}.part").rename(args.folder / name)
        print("ready:", name, flush=True)
    if not args.names:
        shutil.copyfile(hf_hub_download(KOKORO, "onnx/model.onnx"), args.folder / "kokoro.onnx")


if __name__ == "__main__":
    main()
