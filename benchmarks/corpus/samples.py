"""Write calibration and evaluation inputs for the reference corpus.

    python -m benchmarks.corpus.samples DIR [NAME ...]

Writes DIR/NAME.calibration/000.npz... (32 input sets) and DIR/NAME.evaluation/000.npz...
(48 input sets): seeded, batch 1, keyed by input name. The two share no photograph and
no sentence. Text encoders also get DIR/NAME.batches/: padded batches of 32 sentences.
All material ships with scikit-image, scikit-learn and Python (so the text varies with the Python
version); only the tokenizers come from the model hub.
"""

import argparse
import re
import textwrap
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont, ImageOps
from skimage import data
from sklearn.datasets import load_sample_image
from transformers import AutoTokenizer, PreTrainedTokenizerBase

Feeds = dict[str, np.ndarray]
Sampler = Callable[[Generator, str], Feeds]
MODELS: dict[str, Sampler] = {}
COUNTS = {"calibration": 32, "evaluation": 48}
ENCODERS, BATCHES = ("distilbert", "minilm", "reranker"), 5
QUERY = "How are names bound?"
PHOTOS = {
    "calibration": ["astronaut", "coffee", "china.jpg", "immunohistochemistry", "coins", "brick"],
    "evaluation": ["chelsea", "rocket", "flower.jpg", "stereo_motorcycle", "camera", "gravel"],
}
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406])
IMAGENET_STD = np.array([0.229, 0.224, 0.225])
# The share of signal left at each step of DDPM's linear noise schedule.
SIGNAL = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))


def model(sample: Sampler) -> Sampler:
    MODELS[sample.__name__] = sample
    return sample


@cache
def photo(name: str) -> Image.Image:
    pixels = load_sample_image(name) if name.endswith(".jpg") else getattr(data, name)()
    return Image.fromarray(pixels[0] if isinstance(pixels, tuple) else pixels).convert("RGB")


def crop(rng: Generator, split: str, size: int) -> Image.Image:
    """A random square of one of the split's photographs, mirrored half of the time."""
    image = photo(str(rng.choice(PHOTOS[split])))
    side = int(min(image.size) * rng.uniform(0.45, 1))
    left, top = (int(rng.integers(extent - side + 1)) for extent in image.size)
    image = image.resize((size, size), box=(left, top, left + side, top + side))
    return ImageOps.mirror(image) if rng.random() < 0.5 else image


def tensor(
    image: Image.Image, mean: float | np.ndarray = 0.5, std: float | np.ndarray = 0.5
) -> np.ndarray:
    """The image as 1x3xHxW, by default scaled to [-1, 1]."""
    pixels = (np.asarray(image) / 255 - mean) / std
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)


@cache
def sentences(split: str) -> list[str]:
    """The split's half of the distinct prose sentences in Python's language reference."""
    text = " ".join(" ".join(topics[key] for key in sorted(topics)).split())
    prose = re.compile(r"[A-Z][A-Za-z0-9 ,;'\"()-]{40,240}\.")
    found = list(dict.fromkeys(filter(prose.fullmatch, re.split(r"(?<=\.) ", text))))
    half = len(found) // 2
    return found[:half] if split == "calibration" else found[half:]


def passage(rng: Generator, split: str, count: int) -> str:
    start = int(rng.integers(len(sentences(split)) - count + 1))
    return " ".join(sentences(split)[start : start + count])


@cache
def tokenizer(repo: str = "sentence-transformers/all-MiniLM-L6-v2") -> PreTrainedTokenizerBase:
    return AutoTokenizer.from_pretrained(repo)


def printed(rng: Generator, text: str, size: tuple[int, int], points: int) -> np.ndarray:
    """Dark text on light paper, slightly tilted, with sensor noise."""
    paper, ink = (tuple(rng.integers(low, low + 70, 3).tolist()) for low in (186, 0))
    image = Image.new("RGB", size, paper)
    font = ImageFont.load_default(points)
    ImageDraw.Draw(image).text((8, 4), text, ink, font, spacing=int(points * 0.8))
    image = image.rotate(rng.uniform(-0.7, 0.7), Image.Resampling.BILINEAR, fillcolor=paper)
    clean = tensor(image)
    return (clean + rng.normal(0, rng.uniform(0, 0.05), clean.shape)).clip(-1, 1).astype(np.float32)


@model
def resnet50(rng: Generator, split: str) -> Feeds:
    return {"pixel_values": tensor(crop(rng, split, 224), IMAGENET_MEAN, IMAGENET_STD)}


@model
def resnet18(rng: Generator, split: str) -> Feeds:
    return resnet50(rng, split)


@model
def vit_base(rng: Generator, split: str) -> Feeds:
    return {"pixel_values": tensor(crop(rng, split, 224))}


@model
def ddpm_unet(rng: Generator, split: str) -> Feeds:
    clean, step = tensor(crop(rng, split, 32)), rng.integers(len(SIGNAL))
    noised = SIGNAL[step] ** 0.5 * clean + (1 - SIGNAL[step]) ** 0.5 * rng.normal(size=clean.shape)
    return {"sample": noised.astype(np.float32), "timestep": np.array([step], np.int64)}


@model
def minilm(rng: Generator, split: str) -> Feeds:
    """One to five sentences: up to 128 tokens, unpadded."""
    text = passage(rng, split, int(rng.integers(1, 6)))
    ids = np.array([tokenizer()(text, truncation=True, max_length=128).input_ids], np.int64)
    return {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "token_type_ids": np.zeros_like(ids),
    }


@model
def distilbert(rng: Generator, split: str) -> Feeds:
    """DistilBERT shares MiniLM's vocabulary, and has no token types."""
    feeds = minilm(rng, split)
    del feeds["token_type_ids"]
    return feeds


@model
def reranker(rng: Generator, split: str) -> Feeds:
    pair = tokenizer()(QUERY, passage(rng, split, int(rng.integers(1, 4))), return_tensors="np")
    return dict(pair)


def padded_batch(rng: Generator, name: str) -> Feeds:
    """Any 32 sentences of the language reference, each padded to the longest or to 128 tokens."""
    text = " ".join(" ".join(topics[key] for key in sorted(topics)).split())
    chosen = rng.choice([s for s in re.split(r"(?<=\.) ", text) if 30 < len(s) < 600], 32).tolist()
    texts = ([QUERY] * len(chosen), chosen) if name == "reranker" else (chosen,)
    batch = tokenizer()(*texts, padding=True, truncation=True, max_length=128, return_tensors="np")
    return {key: batch[key] for key in MODELS[name](rng, "evaluation")}


@model
def smollm2_cache(rng: Generator, split: str) -> Feeds:
    """A first step: 128 tokens and an empty cache."""
    text = passage(rng, split, 16)
    ids = np.array(
        [tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")(text).input_ids[:128]], np.int64
    )
    names = (f"past_key_values.{layer}.{part}" for layer in range(30) for part in ("key", "value"))
    feeds = {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "position_ids": np.arange(ids.size)[None],
    }
    return feeds | dict.fromkeys(names, np.zeros((1, 3, 0, 64), np.float32))


@model
def ppocr_rec(rng: Generator, split: str) -> Feeds:
    line = textwrap.wrap(passage(rng, split, 1), 28)[0]
    return {"x": printed(rng, line, (480, 48), int(rng.integers(26, 35)))}


@model
def ppocr_det(rng: Generator, split: str) -> Feeds:
    points = int(rng.integers(14, 29))
    lines = textwrap.wrap(passage(rng, split, int(rng.integers(2, 8))), 1200 // points)
    return {"x": printed(rng, "\n".join(lines), (640, 320), points)}


def main() -> None:
    parser = argparse.ArgumentParser(description="Write calibration and evaluation inputs.")
    parser.add_argument("folder", metavar="DIR", type=Path)
    parser.add_argument("names", metavar="NAME", nargs="*", help=", ".join(MODELS))
    args = parser.parse_args()
    if unknown := sorted(set(args.names) - set(MODELS)):
        parser.error(f"unknown model: {', '.join(unknown)}")
    for name in args.names or MODELS:
        for split, count in COUNTS.items():
            folder = args.folder / f"{name}.{split}"
            folder.mkdir(parents=True, exist_ok=True)
            rng = np.random.default_rng(zlib.crc32(folder.name.encode()))
            for index in range(count):
                np.savez(folder / f"{index:03}.npz", **MODELS[name](rng, split))
        if name in ENCODERS:
            (folder := args.folder / f"{name}.batches").mkdir(exist_ok=True)
            for index in range(BATCHES):
                batch = padded_batch(np.random.default_rng(index), name)
                np.savez(folder / f"{index:03}.npz", **batch)
        print("ready:", name, flush=True)


if __name__ == "__main__":
    main()
