"""A small decoder with a cache, and the loop that serves it."""

import numpy as np
import onnxruntime
import pytest

from graphopt.testing import normal, parse

VOCABULARY, WIDTH, DEPTH = 40, 32, 16
needs_the_kernel = pytest.mark.skipif(
    tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 32),
    reason="GroupQueryAttention honours positions and masks from ONNX Runtime 1.32 on",
)
# Each makes `bias` of `real`, and of `back`: how far a key lies before a query.
MASKS = {
    "causal": "earlier = GreaterOrEqual(back, i0)\n bias = And(earlier, real)",
    "window": """earlier = GreaterOrEqual(back, i0)
        near = Less(back, i3)
        within = And(earlier, near)
        bias = And(within, real)""",
    "slopes": """earlier = GreaterOrEqual(back, i0)
        shown = And(earlier, real)
        distance = Cast<to = 1>(back)
        falling = Mul(distance, slopes)
        bias = Where(shown, falling, low)""",
    "both ways": "any = GreaterOrEqual(back, back)\n bias = And(any, real)",
}
LAYER = """
    n{n} = RMSNormalization(x{n}, gain)
    q{n} = MatMul(n{n}, wq{n})
    k{n} = MatMul(n{n}, wk{n})
    v{n} = MatMul(n{n}, wv{n})
    qr{n} = RotaryEmbedding<num_heads = 2>(q{n}, cos, sin)
    kr{n} = RotaryEmbedding<num_heads = 1>(k{n}, cos, sin)
    a{n}, "present.{n}.key", "present.{n}.value" = Attention<q_num_heads=2, kv_num_heads=1>(
        qr{n}, kr{n}, v{n}, bias, "past.{n}.key", "past.{n}.value")
    o{n} = MatMul(a{n}, wo{n})
    x{next} = Add(o{n}, x{n})
"""
CACHES = [f"{layer}.{part}" for layer in range(2) for part in ("key", "value")]


def decoder(mask="causal"):
    pasts = ", ".join(f'float[batch,1,past,{DEPTH}] "past.{name}"' for name in CACHES)
    presents = ", ".join(f'float[batch,1,total,{DEPTH}] "present.{name}"' for name in CACHES)
    widths = {"q": WIDTH, "k": DEPTH, "v": DEPTH, "o": WIDTH}
    shapes = {f"w{kind}{n}": (WIDTH, width) for n in range(2) for kind, width in widths.items()}
    return parse(
        f"""decoder (int64[batch,tokens] ids, int64[batch,total] mask,
            int64[batch,tokens] positions, {pasts})
        => (float[batch,tokens,{VOCABULARY}] logits, {presents})
        <int64 i0 = {{0}}, int64 i1 = {{1}}, int64 i2 = {{2}}, int64 i3 = {{3}},
         float low = {{-1e30}}, int64[1] at1 = {{1}}, int64[1] at2 = {{2}},
         int64[2] inner = {{1, 2}}> {{
            sizes = Shape(ids)
            count = Gather(sizes, i1)
            held = Shape("past.0.key")
            cached = Gather(held, i2)
            length = Add(cached, count)
            keys = Range(i0, length, i1)
            queries = Range(cached, length, i1)
            column = Unsqueeze(queries, at1)
            back = Sub(column, keys)
            flags = Cast<to = 9>(mask)
            real = Unsqueeze(flags, inner)
            {MASKS[mask]}
            places = Cast<to = 1>(positions)
            place = Unsqueeze(places, at2)
            angles = Mul(place, rates)
            cos = Cos(angles)
            sin = Sin(angles)
            x0 = Gather(table, ids)
            {LAYER.format(n=0, next=1)}
            {LAYER.format(n=1, next=2)}
            last = RMSNormalization(x2, gain)
            logits = MatMul(last, head)
        }}""",
        opset=23,
        table=normal(VOCABULARY, WIDTH),
        head=normal(WIDTH, VOCABULARY) / 4,
        gain=1 + normal(WIDTH) / 4,
        rates=0.5 ** np.arange(DEPTH // 2, dtype=np.float32),
        slopes=np.array([-0.5, -0.1], np.float32).reshape(1, 2, 1, 1),
        **{name: normal(*shape, seed=n) / 4 for n, (name, shape) in enumerate(shapes.items())},
    )


def prompt(mask, seed=0):
    mask = np.array(mask)
    return {
        "ids": np.random.default_rng(seed).integers(0, VOCABULARY, mask.shape),
        "mask": mask,
        "positions": np.maximum(mask.cumsum(1) - 1, 0),
    } | {f"past.{name}": np.zeros((len(mask), 1, 0, DEPTH), np.float32) for name in CACHES}


def generated(model, feeds, steps=5, *, shared=False):
    """The logits of each row's last real token in each greedy step."""
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), None, ["CPUExecutionProvider"]
    )
    held, rows, found = onnxruntime.OrtValue.ortvalue_from_numpy, len(feeds["ids"]), []
    feeds, room = dict(feeds), (rows, 1, 32 if shared else 0, DEPTH)
    caches = {name: held(np.full(room, 99, np.float32)) for name in CACHES}
    for _ in range(steps):
        binding = session.io_binding()
        binding.bind_output("logits")
        for name in ("ids", "mask", "positions"):
            binding.bind_cpu_input(name, feeds[name])
        for name, cache in caches.items():
            binding.bind_ortvalue_input(f"past.{name}", cache)
            if shared:
                binding.bind_ortvalue_output(f"present.{name}", cache)
            else:
                binding.bind_output(f"present.{name}")
        session.run_with_iobinding(binding)
        logits, *presents = binding.copy_outputs_to_cpu()
        caches = caches if shared else dict(zip(CACHES, map(held, presents), strict=True))
        ends = [np.flatnonzero(row[-logits.shape[1] :])[-1:].sum() for row in feeds["mask"]]
        found.append(logits[np.arange(rows), ends])
        feeds["ids"] = found[-1].argmax(1)[:, None]
        feeds["positions"] = feeds["mask"].sum(1, keepdims=True)
        feeds["mask"] = np.pad(feeds["mask"], [(0, 0), (0, 1)], constant_values=1)
    return np.array(found)
