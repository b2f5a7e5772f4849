"""A small image classifier, decomposed as an exporter would. Its weights are seeded noise."""

from typing import Any

import numpy as np
import onnx

_GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
demo (float[batch,3,height,width] image) => (float[batch,10] scores)
<
  int64 first = {0}, int64[1] front = {0}, int64[1] rest = {-1}, int64[1] channels = {16},
  int64[3] groups = {0, 4, -1}, int64[4] heads = {0, 0, 2, 8}, int64[3] merged = {0, 0, 16},
  float[4] ones = {1, 1, 1, 1}, float[4] zeros = {0, 0, 0, 0}, int64[8] pads = {0,0,1,1,0,0,1,1},
  float[4] doubling = {1, 1, 2, 2}, int64 rank = {4}, float zero = {0}, float three = {3},
  float six = {6}, int64[1] middle = {128}, int64[1] end = {256},
  float half = {0.5}, float one = {1}, float two = {2}, float eight = {8}, float epsilon = {1e-5}
>
{
  # A test of the rank that can only go one way.
  image_size = Shape(image)
  image_rank = Size(image_size)
  is_batch = Equal(image_rank, rank)
  images = If(is_batch) <
    then_branch = batch () => (float[batch,3,height,width] same) { same = Identity(image) },
    else_branch = single () => (float[batch,3,height,width] other) { other = Mul(image, half) }
  >

  # Convolutions, with BatchNormalization, hard-swish, upsampling, GroupNorm and SiLU.
  padded = Pad(images, pads)
  stem = Conv<strides = [2, 2]>(padded, stem_weight)
  normal = BatchNormalization(stem, bn_scale, bn_shift, bn_mean, bn_variance)
  lifted = Add(normal, three)
  clipped = Clip(lifted, zero, six)
  swished = Mul(normal, clipped)
  features = Div(swished, six)
  larger = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(
    features, "", doubling
  )
  mixed = Conv<pads = [1, 1, 1, 1]>(larger, mix_weight)
  grouped = Reshape(mixed, groups)
  standard = InstanceNormalization(grouped, ones, zeros)
  size = Shape(mixed)
  ungrouped = Reshape(standard, size)
  scaled = Mul(ungrouped, gn_scale)
  shifted = Add(scaled, gn_shift)
  gate = Sigmoid(shifted)
  active = Mul(shifted, gate)
  maps = Conv<strides = [4, 4]>(active, down_weight)

  # Pixels become tokens, by way of shape arithmetic.
  maps_size = Shape(maps)
  count = Gather(maps_size, first)
  counts = Unsqueeze(count, front)
  flat_size = Concat<axis = 0>(counts, channels, rest)
  flat = Reshape(maps, flat_size)
  tokens = Transpose<perm = [0, 2, 1]>(flat)

  # LayerNorm.
  mean = ReduceMean<axes = [-1]>(tokens)
  centred = Sub(tokens, mean)
  squares = Pow(centred, two)
  variance = ReduceMean<axes = [-1]>(squares)
  safe = Add(variance, epsilon)
  deviation = Sqrt(safe)
  unit = Div(centred, deviation)
  stretched = Mul(unit, ln_scale)
  x = Add(stretched, ln_shift)

  # Attention with two heads.
  q = MatMul(x, q_weight)
  k = MatMul(x, k_weight)
  v = MatMul(x, v_weight)
  q_split = Reshape(q, heads)
  k_split = Reshape(k, heads)
  v_split = Reshape(v, heads)
  q_heads = Transpose<perm = [0, 2, 1, 3]>(q_split)
  k_heads = Transpose<perm = [0, 2, 1, 3]>(k_split)
  v_heads = Transpose<perm = [0, 2, 1, 3]>(v_split)
  k_turned = Transpose<perm = [0, 1, 3, 2]>(k_heads)
  products = MatMul(q_heads, k_turned)
  root = Sqrt(eight)
  logits = Div(products, root)
  weights = Softmax<axis = -1>(logits)
  kept = Dropout(weights)
  attended = MatMul(kept, v_heads)
  gathered = Transpose<perm = [0, 2, 1, 3]>(attended)
  joined = Reshape(gathered, merged)
  residual = Add(tokens, joined)

  # RMSNorm, a hidden layer with a GELU gate, and the head.
  powers = Pow(residual, two)
  power = ReduceMean<axes = [-1]>(powers)
  safe_power = Add(power, epsilon)
  magnitude = Sqrt(safe_power)
  direction = Div(residual, magnitude)
  y = Mul(direction, rms_scale)
  product = MatMul(y, hidden_weight)
  hidden = Add(product, hidden_bias)
  left = Slice(hidden, front, middle, rest)
  right = Slice(hidden, middle, end, rest)
  root_two = Sqrt(two)
  argument = Div(right, root_two)
  erf = Erf(argument)
  raised = Add(erf, one)
  doubled = Mul(right, raised)
  gelu = Mul(doubled, half)
  gated = Mul(left, gelu)
  pooled = ReduceMean<axes = [1], keepdims = 0>(gated)
  head_turned = Transpose(head_weight)
  raw = MatMul(pooled, head_turned)
  cooled = Mul(raw, half)
  biased = Add(cooled, head_bias)
  scores = Identity(biased)
}
"""

_C, _WIDE, _HIDDEN, _CLASSES = 16, 64, 256, 10
_WEIGHTS = {
    "stem_weight": (_WIDE, 3, 3, 3),
    "mix_weight": (_WIDE, _WIDE, 3, 3),
    "down_weight": (_C, _WIDE, 2, 2),
    "q_weight": (_C, _C),
    "k_weight": (_C, _C),
    "v_weight": (_C, _C),
    "hidden_weight": (_C, _HIDDEN),
    "head_weight": (_CLASSES, _HIDDEN // 2),
}
_SCALES = {
    "bn_scale": (_WIDE,),
    "bn_variance": (_WIDE,),
    "gn_scale": (_WIDE, 1, 1),
    "ln_scale": (_C,),
    "rms_scale": (_C,),
}
_SHIFTS = {
    "bn_shift": (_WIDE,),
    "bn_mean": (_WIDE,),
    "gn_shift": (_WIDE, 1, 1),
    "ln_shift": (_C,),
    "hidden_bias": (_HIDDEN,),
    "head_bias": (_CLASSES,),
}


def build_network() -> onnx.ModelProto:
    rng = np.random.default_rng(0)
    arrays = {name: rng.normal(0, 0.15, shape) for name, shape in (_WEIGHTS | _SHIFTS).items()}
    arrays |= {name: rng.uniform(0.5, 1.5, shape) for name, shape in _SCALES.items()}
    model = onnx.parser.parse_model(_GRAPH)
    for name, array in arrays.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype(np.float32), name))
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def sample_images(count: int) -> list[dict[str, Any]]:
    rng = np.random.default_rng(1)
    return [{"image": rng.standard_normal((1, 3, 16, 16), np.float32)} for _ in range(count)]
