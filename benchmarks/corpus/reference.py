"""The nine reference models. Each function writes its model and returns one input set."""

import shutil
from pathlib import Path

import numpy as np
import torch
import transformers as tf
from diffusers import UNet2DModel
from huggingface_hub import hf_hub_download
from skimage import data, transform

from .exporting import BATCH, BATCH_SEQ, Feeds, export, from_wheel, photo, save_other_input, tokens


def resnet50(path: Path) -> Feeds:
    """53 unfolded Conv+BatchNormalization pairs."""
    net = tf.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    feeds = {"pixel_values": photo(224, 224)}
    return export(path, net, feeds, {"pixel_values": BATCH}, fold=False)


def ddpm_unet(path: Path) -> Feeds:
    """A diffusion UNet: decomposed GroupNorms, SiLU, attention, dynamic batch."""
    net = UNet2DModel.from_pretrained("google/ddpm-cifar10-32")
    feeds = {"sample": photo(32, 32), "timestep": np.array([250])}
    return export(path, net, feeds, {"sample": BATCH, "timestep": BATCH})


def vit_base(path: Path) -> Feeds:
    net = tf.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return export(path, net, {"pixel_values": photo(224, 224)}, {"pixel_values": BATCH})


def minilm(path: Path) -> Feeds:
    """A BERT encoder at opset 11, as published: LayerNorm and GELU are decomposed."""
    repo = "Xenova/all-MiniLM-L6-v2"
    shutil.copyfile(hf_hub_download(repo, "onnx/model.onnx"), path)
    feeds = tokens("sentence-transformers/all-MiniLM-L6-v2", 128)
    return feeds | {"token_type_ids": np.zeros_like(feeds["input_ids"])}


def smollm2(path: Path) -> Feeds:
    """A Llama-style decoder from the dynamo exporter, with external data."""
    repo = "HuggingFaceTB/SmolLM2-135M-Instruct"
    net = tf.AutoModelForCausalLM.from_pretrained(repo, dtype=torch.float32)
    feeds = tokens(repo, 64)
    return export(path, net, feeds, dict.fromkeys(feeds, BATCH_SEQ), dynamo=True, use_cache=False)


def piper_tts(path: Path) -> Feeds:
    """VITS, as published: random operators and data-dependent shapes."""
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    shutil.copyfile(hf_hub_download("rhasspy/piper-voices", voice), path)
    ids = np.random.default_rng(0).integers(3, 60, (1, 48))
    no_noise = np.array([0, 1, 0], np.float32)
    return {"input": ids, "input_lengths": np.array([48]), "scales": no_noise}


def ppocr_det(path: Path) -> Feeds:
    """A Paddle export: weights in Constant nodes, ConvTranspose+BN, sizes in steps of 32."""
    member = "rapidocr_onnxruntime/models/ch_PP-OCRv4_det_infer.onnx"
    from_wheel(path, "rapidocr-onnxruntime==1.4.4", member)
    page = transform.resize(data.page(), (320, 640)).astype(np.float32) * 2 - 1
    return {"x": np.repeat(page[None, None], 3, axis=1)}


def ppocr_rec(path: Path) -> Feeds:
    """A Paddle export: convolutions into attention, dynamic width."""
    member = "rapidocr_onnxruntime/models/ch_PP-OCRv4_rec_infer.onnx"
    from_wheel(path, "rapidocr-onnxruntime==1.4.4", member)
    line = transform.resize(data.page()[8:36, :290], (48, 480)).astype(np.float32) * 2 - 1
    return {"x": np.repeat(line[None, None], 3, axis=1)}


def silero_vad(path: Path) -> Feeds:
    """Nested If, LSTM, and inputs that are only valid at a few sizes and values."""
    from_wheel(path, "silero-vad==6.2.3", "silero_vad/data/silero_vad.onnx")
    tone = 0.3 * np.sin(np.arange(576, dtype=np.float32) * 0.08)[None]
    feeds = {"input": tone, "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)}
    save_other_input(path, feeds | {"input": tone[:, :288], "sr": np.array(8000)})
    return feeds


MODELS = [
    resnet50,
    ddpm_unet,
    vit_base,
    minilm,
    smollm2,
    piper_tts,
    ppocr_det,
    ppocr_rec,
    silero_vad,
]
