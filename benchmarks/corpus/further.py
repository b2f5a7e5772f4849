"""Models of other families and exporters. Each function writes one and returns an input set."""

from pathlib import Path

import numpy as np
import torch
import transformers as tf
from diffusers import UNet2DConditionModel
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from .exporting import (
    BATCH,
    BATCH_SEQ,
    TEXT,
    Feeds,
    export,
    from_wheel,
    photo,
    tokens,
    traced_arguments,
)
from .networks import CachedDecoder, ResNet18, seed_normalizations


def chord(samples: int, rate: int) -> np.ndarray:
    """A major triad that swells and fades twice a second, over faint noise."""
    seconds = np.arange(samples) / rate
    notes = sum(np.sin(2 * np.pi * pitch * seconds) for pitch in (220, 277.2, 329.6))
    noise = np.random.default_rng(0).normal(0, 0.005, samples)
    return (0.2 * notes * np.sin(2 * np.pi * seconds) ** 2 + noise).astype(np.float32)


def resnet18(path: Path) -> Feeds:
    """Dynamo exporter: unfolded BatchNormalization, dynamic batch and image size."""
    net = ResNet18()
    net.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    axes = {"pixel_values": {0: "batch", 2: "height", 3: "width"}}
    return export(path, net, {"pixel_values": photo(224, 224)}, axes, dynamo=True)


def distilbert(path: Path) -> Feeds:
    """Dynamo exporter: an encoder whose classifier reads one token."""
    repo = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    net = tf.AutoModelForSequenceClassification.from_pretrained(repo)
    feeds = tokens(repo, 64)
    return export(path, net, feeds, dict.fromkeys(feeds, BATCH_SEQ), dynamo=True)


def t5_encoder(path: Path) -> Feeds:
    """TorchScript exporter: RMSNorm, and unscaled attention with a position bias."""
    repo = "google-t5/t5-small"
    feeds = tokens(repo, 64)
    net = tf.T5EncoderModel.from_pretrained(repo)
    return export(path, net, feeds, dict.fromkeys(feeds, BATCH_SEQ))


def whisper_encoder(path: Path) -> Feeds:
    """Dynamo exporter with its own clean-up: 1-D convolutions into attention over 1500 frames."""
    repo = "openai/whisper-tiny"
    extractor = tf.WhisperFeatureExtractor.from_pretrained(repo)
    features = extractor(chord(160_000, 16_000), sampling_rate=16_000, return_tensors="np")
    feeds = {"input_features": features.input_features}
    net = tf.WhisperModel.from_pretrained(repo).encoder
    return export(path, net, feeds, {"input_features": BATCH}, dynamo=True, optimize=True)


def distilgpt2_cache(path: Path) -> Feeds:
    """TorchScript exporter: a decoder with a key-value cache, fused QKV and tanh GELU."""
    repo, cached = "distilbert/distilgpt2", 24
    net = tf.AutoModel.from_pretrained(repo).eval()
    text = tokens(repo, cached + 8)
    with torch.no_grad():
        cache = net(torch.from_numpy(text["input_ids"][:, :cached])).past_key_values
    past = {
        f"past.{index}.{name}": part.numpy()
        for index, layer in enumerate(cache.layers)
        for name, part in (("key", layer.keys), ("value", layer.values))
    }
    present = [name.replace("past", "present") for name in past]
    feeds = text | {"input_ids": text["input_ids"][:, cached:]} | past
    axes = {"input_ids": BATCH_SEQ, "attention_mask": {0: "batch", 1: "total"}, "output": BATCH_SEQ}
    axes |= {name: {0: "batch", 2: "past"} for name in past}
    axes |= {name: {0: "batch", 2: "total"} for name in present}
    with torch.no_grad():
        torch.onnx.export(
            CachedDecoder(net).eval(),
            traced_arguments(feeds),
            path,
            input_names=list(feeds),
            output_names=["output", *present],
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )
    return feeds


def text_unet(path: Path) -> Feeds:
    """Dynamo exporter: Stable Diffusion's UNet at a small width, with seeded, untrained weights."""
    torch.manual_seed(0)
    net = UNet2DConditionModel(
        block_out_channels=(64, 128),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=96,
        attention_head_dim=2,
    )
    seed_normalizations(net)
    rng = np.random.default_rng(0)
    feeds = {
        "sample": rng.standard_normal((1, 4, 32, 32), np.float32),
        "timestep": np.array([250], np.int64),
        "encoder_hidden_states": rng.standard_normal((1, 20, 96), np.float32),
    }
    axes = {"sample": BATCH, "timestep": BATCH, "encoder_hidden_states": BATCH_SEQ}
    return export(path, net, feeds, axes, dynamo=True)


def basic_pitch(path: Path) -> Feeds:
    """Converted from TensorFlow: NHWC convolutions between Transposes, after a filter bank."""
    from_wheel(path, "basic-pitch==0.4.0", "basic_pitch/saved_models/icassp_2022/nmp.onnx")
    return {"serving_default_input_2:0": chord(43_844, 22_050)[None, :, None]}


def magika(path: Path) -> Feeds:
    """Converted from JAX by way of TensorFlow: one-hot bytes, and decomposed norms and GELU."""
    from_wheel(path, "magika==1.0.3", "magika/models/standard_v3_3/model.onnx")
    return {"bytes": np.array([list((TEXT * 2).encode()[:2048])], np.int32)}


MODELS = [
    resnet18,
    distilbert,
    t5_encoder,
    whisper_encoder,
    distilgpt2_cache,
    text_unet,
    basic_pitch,
    magika,
]
