"""A small image classifier, spelled as an exporter would. Its weights are seeded noise."""

import numpy as np
import onnx

CHANNELS, CLASSES = 16, 10

_GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
demo (float[batch,3,height,width] image) => (float[batch,10] scores)
<
  int64 first = {0}, int64[1] front = {0}, int64[1] rest = {-1}, int64[1] channels = {16},
  int64[3] groups = {0, 4, -1}, int64[4] heads = {0, 0, 2, 8}, int64[3] merged = {0, 0, 16},
  float[4] ones = {1, 1, 1, 1}, float[4] zeros = {0, 0, 0, 0}, int64[8] pads = {0,0,1,1,0,0,1,1},
  float half = {0.5}, float one = {1}, float two = {2}, float eight = {8}, float epsilon = {1e-5}
>
{
  # Convolutions, with BatchNormalization, GroupNorm and SiLU.
  padded = Pad(image, pads)
  stem = Conv<strides = [2, 2]>(padded, stem_weight)
  normal = BatchNormalization(stem, bn_scale, bn_shift, bn_mean, bn_variance)
  features = Relu(normal)
  mixed = Conv<pads = [1, 1, 1, 1]>(features, mix_weight)
  grouped = Reshape(mixed, groups)
  standard = InstanceNormalization(grouped, ones, zeros)
  size = Shape(mixed)
  ungrouped = Reshape(standard, size)
  scaled = Mul(ungrouped, gn_scale)
  shifted = Add(scaled, gn_shift)
  gate = Sigmoid(shifted)
  active = Mul(shifted, gate)
  maps = Conv<strides = [2, 2]>(active, down_weight)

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

  # A hidden layer with GELU, and the head.
  hidden = MatMul(residual, hidden_weight)
  root_two = Sqrt(two)
  argument = Div(hidden, root_two)
  erf = Erf(argument)
  raised = Add(erf, one)
  gated = Mul(hidden, raised)
  gelu = Mul(gated, half)
  pooled = ReduceMean<axes = [1], keepdims = 0>(gelu)
  head_turned = Transpose(head_weight)
  raw = MatMul(pooled, head_turned)
  cooled = Mul(raw, half)
  biased = Add(cooled, head_bias)
  scores = Identity(biased)
}
"""

_C, _HIDDEN = CHANNELS, 16 * CHANNELS
_WEIGHTS = {
    "stem_weight": (_C, 3, 3, 3),
    "mix_weight": (4 * _C, _C, 3, 3),
    "down_weight": (_C, 4 * _C, 2, 2),
    "q_weight": (_C, _C),
    "k_weight": (_C, _C),
    "v_weight": (_C, _C),
    "hidden_weight": (_C, _HIDDEN),
    "head_weight": (CLASSES, _HIDDEN),
}
_SCALES = {"bn_scale": (_C,), "bn_variance": (_C,), "gn_scale": (4 * _C, 1, 1), "ln_scale": (_C,)}
_SHIFTS = {
    "bn_shift": (_C,),
    "bn_mean": (_C,),
    "gn_shift": (4 * _C, 1, 1),
    "ln_shift": (_C,),
    "head_bias": (CLASSES,),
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
