"""The built-in targets."""

from graphopt import DataType, Target

from ..common.cuda_kernels import last_opsets
from ..common.cuda_placement import describe_placement
from . import directml
from .advice import convolutions, float_weights
from .cuda.limits import CUDA_OPERATORS
from .limits import element_types, input_rank, opset_up_to
from .tensorrt import TENSORRT_OPERATORS, screen

_EVERYWHERE = (
    "inline-branches",
    "unpack-sequences",
    "clean-up",
    "fold-shapes",
    "fold-constants",
    "drop-index-grids",
    "share-sizes",
    "fold-batch-norm",
    "fuse-group-norm",
    "fuse-layer-norm",
    "fuse-rms-norm",
    "fuse-activations",
    "fuse-rotary",
    "fuse-attention",
    "merge-chains",
    "fold-pads",
    "shorten-activations",
    "cancel-transposes",
    "simplify-arithmetic",
    "fold-scales",
    "merge-products",
    "slices-to-split",
)

_FASTER_ON_CPUS = (
    "hoist-selection",
    "skip-padding",
    "scale-queries",
    "avoid-skip-norm",
    "conv-before-upsampling",
    "shift-as-conv",
    "fill-channel-blocks",
    "conv1d-as-2d",
    "linear-as-conv",
)

_FASTER_IN_OPENVINO = ("hoist-selection", "conv-before-upsampling")

_FASTER_ON_CUDA = (
    "channels-last",
    "fuse-skip-norm",
    "fuse-split-gelu",
    "fuse-biases",
    "avoid-copies",
)

_SLOW_GROUP_NORM = (
    "ONNX Runtime's CPU provider runs GroupNormalization at under half the speed of the "
    "InstanceNormalization pattern"
)

_SLOW_HARD_SIGMOID = "OpenVINO fuses the Clip form into a Conv, and HardSigmoid halves its speed"

PORTABLE = Target(
    "portable",
    "The smallest, cleanest graph in standard operators",
    _EVERYWHERE,
    notes={"GroupNormalization": f"{_SLOW_GROUP_NORM}; `--target ort-cpu` keeps the pattern"},
    discourages={"HardSigmoid": _SLOW_HARD_SIGMOID},
    computes_in_half=False,
    advise=float_weights,
)

ORT_CPU = Target(
    "ort-cpu",
    "The lowest latency in ONNX Runtime on a CPU",
    (*_EVERYWHERE, *_FASTER_ON_CPUS),
    tunable=(*_FASTER_ON_CPUS, "winograd-conv", "merge-parallel"),
    opset=23,
    operators={
        "Attention": [opset_up_to(24, "Attention has no kernel from opset 25 on")],
        "com.microsoft::DynamicQuantizeMatMul": [],
        "com.microsoft::GatherBlockQuantized": [],
        "com.microsoft::GroupQueryAttention": [],
        "com.microsoft::MatMulIntegerToFloat": [],
        "com.microsoft::MatMulNBits": [],
        "com.microsoft::QLinearAdd": [],
        "com.microsoft::SkipSimplifiedLayerNormalization": [
            element_types(DataType.FLOAT),
            input_rank(3),
        ],
    },
    avoids={"GroupNormalization": _SLOW_GROUP_NORM},
    computes_in_half=False,
    provider="cpu",
)

ORT_CUDA = Target(
    "ort-cuda",
    "The fused kernels of ONNX Runtime's CUDA provider",
    (*_EVERYWHERE, "inline-functions", *_FASTER_ON_CUDA),
    opset=23,
    tunable=(*_FASTER_ON_CUDA, "split-conv-bias", "merge-parallel"),
    operators=CUDA_OPERATORS,
    avoids={"QuantizeLinear": "ONNX Runtime's CUDA provider has almost no int8 kernels"},
    layouts=("nhwc", "nchw"),
    last_opsets=last_opsets(),
    provider="cuda",
    describe=describe_placement,
    advise=convolutions,
)

OPENVINO = Target(
    "openvino",
    "The lowest latency in OpenVINO on a CPU",
    (*_EVERYWHERE, *_FASTER_IN_OPENVINO),
    tunable=(*_FASTER_IN_OPENVINO, "merge-parallel"),
    discourages={"HardSigmoid": _SLOW_HARD_SIGMOID},
    computes_in_half=False,
    integers_pay=True,
    runtimes=("openvino",),
)

TENSORRT = Target(
    "tensorrt",
    "Standard operators that TensorRT's parser supports",
    # It fuses decomposed attention itself, and fails on an Attention that no kernel fits.
    (*(name for name in _EVERYWHERE if name != "fuse-attention"), "cast-bytes-first"),
    operators=TENSORRT_OPERATORS,
    unshared=("QuantizeLinear", "DequantizeLinear"),
    integers_pay=True,
    runtimes=("tensorrt",),
    names_tie_sizes=True,
    screen=screen,
    avoids={"DynamicQuantizeLinear": "TensorRT needs the range of each activation in advance"},
)

DIRECTML = Target(
    "directml",
    "The documented kernels of ONNX Runtime's DirectML provider",
    (*_EVERYWHERE, "inline-functions", "fuse-skip-norm", "fuse-biases"),
    opset=17,
    newest_opset=directml.NEWEST_OPSET,
    operators=directml.OPERATORS,
    avoids=directml.MISSING,
    last_opsets=directml.LAST_OPSETS,
    describe=directml.describe,
)

TARGETS = [PORTABLE, ORT_CPU, ORT_CUDA, OPENVINO, TENSORRT, DIRECTML]
