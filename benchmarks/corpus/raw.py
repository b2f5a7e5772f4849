"""Write raw data for the folders of `hub.py`: sentences, pairs, recordings and photographs.

    python -m benchmarks.corpus.raw DIR

Writes DIR/calibration/ and DIR/evaluation/, which share no sentence and no photograph. The material
is that of `samples.py`. The recordings are its sentences, spoken by Piper voices.
"""

import csv
import sys
import wave
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import ImageOps
from piper import PiperVoice

from .samples import passage, photo, sentences

TASKS = ["Translate to German: ", "Summarize: ", "Translate to French: ", "Paraphrase: "]
VOICES = [
    "en/en_US/ljspeech/medium/en_US-ljspeech-medium",
    "en/en_US/john/medium/en_US-john-medium",
]
# Those that show things a detector knows.
PHOTOS = {
    "calibration": ["astronaut", "coffee", "china.jpg", "rocket"],
    "evaluation": ["chelsea", "stereo_motorcycle", "camera", "flower.jpg"],
}
TEXTS, RECORDINGS, VIEWS = 128, 48, 4


def write_texts(folder: Path, split: str, rng: np.random.Generator) -> None:
    lines = rng.choice(sentences(split), TEXTS, replace=False).tolist()
    # After a whole sentence, GPT-2 writes little but line ends.
    openings = (" ".join(line.split()[: len(line.split()) // 2]) for line in lines)
    (folder / "openings.txt").write_text("\n".join(openings) + "\n", "utf-8")
    prompts = (TASKS[at % len(TASKS)] + line for at, line in enumerate(lines))
    (folder / "instructions.txt").write_text("\n".join(prompts) + "\n", "utf-8")
    with (folder / "pairs.csv").open("w", encoding="utf-8", newline="") as file:
        rows = [["query", "passage"]]
        for at in range(TEXTS):
            text, other = (passage(rng, split, int(rng.integers(1, 5))) for _ in range(2))
            rows.append([" ".join((text if at % 2 else other).split()[1:8]), text])
        csv.writer(file).writerows(rows)


def write_recordings(folder: Path, split: str, rng: np.random.Generator) -> None:
    voices = []
    for name in VOICES:
        hf_hub_download("rhasspy/piper-voices", f"{name}.onnx.json")
        voices.append(PiperVoice.load(hf_hub_download("rhasspy/piper-voices", f"{name}.onnx")))
    for at, line in enumerate(rng.choice(sentences(split), RECORDINGS, replace=False)):
        with wave.open(str(folder / f"{at:03}.wav"), "wb") as file:
            voices[at % len(voices)].synthesize_wav(str(line), file)


def write_photographs(folder: Path, split: str, rng: np.random.Generator) -> None:
    for view in range(VIEWS):
        for name in PHOTOS[split]:
            image = photo(name)
            margins = (rng.uniform(0, 0.12 * bool(view), 4) * (2 * image.size)).astype(int)
            image = ImageOps.crop(image, tuple(margins.tolist()))
            image = ImageOps.mirror(image) if view % 2 else image
            image.save(folder / f"{view}-{Path(name).stem}.jpg", quality=92)


if __name__ == "__main__":
    for seed, split in enumerate(PHOTOS):
        for part, write in (
            ("", write_texts),
            ("photos", write_photographs),
            ("speech", write_recordings),
        ):
            (folder := Path(sys.argv[1], split, part)).mkdir(parents=True, exist_ok=True)
            write(folder, split, np.random.default_rng(seed))
