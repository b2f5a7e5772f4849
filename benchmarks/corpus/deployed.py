"""Models in the form in which they are served. Each function returns one input set."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch
import transformers as tf
from diffusers import UNet2DConditionModel

from .exporting import BATCH, BATCH_SEQ, Feeds, export, tokens


class WithCache(torch.nn.Module):
    def __init__(self, net: torch.nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, ids, mask, positions, *past):
        cache = tf.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        out = self.net(
            input_ids=ids, attention_mask=mask, position_ids=positions, past_key_values=cache
        )
        return out.logits, *(
            t for kept in out.past_key_values.layers for t in (kept.keys, kept.values)
        )


def export_with_cache(path: Path, net: torch.nn.Module, ids: np.ndarray) -> Feeds:
    """A decoder with Optimum's interface. The inputs are those for the last of `ids`."""
    with torch.no_grad():
        cache = net.eval()(torch.from_numpy(ids[:, :-3])).past_key_values
    past = {
        f"past_key_values.{index}.{name}": part.numpy()
        for index, layer in enumerate(cache.layers)
        for name, part in (("key", layer.keys), ("value", layer.values))
    }
    present = [name.replace("past_key_values", "present") for name in past]
    positions = np.arange(ids.shape[1])[None, -3:]
    feeds = {
        "input_ids": ids[:, -3:],
        "attention_mask": np.ones_like(ids),
        "position_ids": positions,
    } | past
    axes = dict.fromkeys(("input_ids", "position_ids", "logits"), BATCH_SEQ)
    axes |= {"attention_mask": {0: "batch", 1: "total"}}
    axes |= {key: {0: "batch", 2: "past"} for key in past} | {
        key: {0: "batch", 2: "total"} for key in present
    }
    with torch.no_grad():
        torch.onnx.export(
            WithCache(net).eval(),
            tuple(torch.from_numpy(np.concatenate([v, v])) for v in feeds.values()),
            str(path),  # Only so does it write a model past 2 GB.
            input_names=list(feeds),
            output_names=["logits", *present],
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )
        cache = net(torch.from_numpy(ids[:, :-1])).past_key_values
    parts = (part.numpy() for layer in cache.layers for part in (layer.keys, layer.values))
    return (
        feeds
        | {"input_ids": ids[:, -1:], "position_ids": positions[:, -1:]}
        | dict(zip(past, parts, strict=False))
    )


def smollm2_cache(path: Path) -> Feeds:
    """The same decoder as people deploy it: a key-value cache, empty on the first step."""
    repo = "HuggingFaceTB/SmolLM2-135M-Instruct"
    net = tf.AutoModelForCausalLM.from_pretrained(repo, dtype=torch.float32)
    return export_with_cache(path, net, tokens(repo, 128)["input_ids"])


def large_decoder(path: Path) -> Feeds:
    """smollm2_cache with ten times the weights, by wider layers, and untrained."""
    repo = "HuggingFaceTB/SmolLM2-135M-Instruct"
    widths = {"hidden_size": 1920, "intermediate_size": 5888, "num_attention_heads": 30}
    config = tf.AutoConfig.from_pretrained(repo, initializer_range=0.02, **widths)
    torch.manual_seed(0)
    net = tf.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # Each weight gets a file there.
        feeds = export_with_cache(
            draft := Path(folder, path.name), net, tokens(repo, 128)["input_ids"]
        )
        onnx.save(onnx.load(draft), path, save_as_external_data=True, location=f"{path.name}.data")
    return feeds


def distilgpt2_prompt(path: Path) -> Feeds:
    """A decoder with a cache and its output layer, on a prompt."""
    repo = "distilbert/distilgpt2"
    net, ids = tf.AutoModelForCausalLM.from_pretrained(repo), tokens(repo, 64)["input_ids"]
    step = export_with_cache(path, net, ids)
    empty = {name: past[:, :, :0] for name, past in step.items() if name.startswith("past")}
    return step | empty | {"input_ids": ids, "position_ids": np.arange(ids.size)[None]}


def reranker(path: Path) -> Feeds:
    """A BERT encoder that scores a query and a passage by its first token."""
    repo = "cross-encoder/ms-marco-MiniLM-L6-v2"
    net = tf.AutoModelForSequenceClassification.from_pretrained(repo)
    feeds = tokens(repo, 64)
    feeds["token_type_ids"] = (np.arange(64)[None] >= 12).astype(np.int64)
    return export(path, net, feeds, dict.fromkeys(feeds, BATCH_SEQ))


def sd_unet(path: Path) -> Feeds:
    """Two levels of Stable Diffusion's UNet at their real widths, with seeded weights."""
    torch.manual_seed(0)
    net = UNet2DConditionModel(
        block_out_channels=(320, 640),
        layers_per_block=1,
        cross_attention_dim=768,
        attention_head_dim=8,
        down_block_types=("CrossAttnDownBlock2D",) * 2,
        up_block_types=("CrossAttnUpBlock2D",) * 2,
    )
    for module in net.modules():
        if isinstance(module, (torch.nn.GroupNorm, torch.nn.LayerNorm)):
            module.weight.data.uniform_(0.5, 1.5)
            module.bias.data.normal_(0, 0.2)
    rng = np.random.default_rng(0)
    feeds = {
        "sample": rng.standard_normal((1, 4, 16, 16), np.float32),
        "timestep": np.array([250], np.float32),
        "encoder_hidden_states": rng.standard_normal((1, 77, 768), np.float32),
    }
    axes = {
        "sample": {0: "batch", 2: "height", 3: "width"},
        "timestep": BATCH,
        "encoder_hidden_states": BATCH,
    }
    return export(path, net, feeds, axes)


MODELS = [smollm2_cache, distilgpt2_prompt, reranker, sd_unet]
