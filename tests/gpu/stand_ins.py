"""ONNX Runtime's real CUDA provider on a machine without a GPU. Needs gcc and binutils.

    python -m tests.gpu.stand_ins kernels > passes/common/cuda_kernels.txt
    python -m tests.gpu.stand_ins place MODEL.onnx ...

The provider is loaded against do-nothing stand-ins for NVIDIA's libraries. It lists its kernels,
partitions graphs and inserts copies as on a GPU, but computes nothing. A model with an LSTM does
not load, since that needs the real cuDNN.
"""

import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

CUDA = "CUDAExecutionProvider"
LIBRARIES = Path(importlib.util.find_spec("onnxruntime").origin).parent / "capi"
PROVIDERS = [LIBRARIES / f"libonnxruntime_providers_{name}.so" for name in ("cuda", "tensorrt")]
_BODIES = {
    "cudaMalloc cudaMallocHost cudaHostAlloc": "(void**p,size_t n){"
    "return posix_memalign(p,256,n?n:1);}",
    "cudaFree cudaFreeHost": "(void*p){free(p);return 0;}",
    "cudaMemcpy cudaMemcpyAsync": "(void*d,void*s,size_t n){memmove(d,s,n);return 0;}",
    "cudaMemset cudaMemsetAsync": "(void*d,int v,size_t n){memset(d,v,n);return 0;}",
    "cudaDriverGetVersion cudaRuntimeGetVersion": "(int*d){*d=13000;return 0;}",
    "cudaStreamCreate cudaStreamCreateWithFlags cudaStreamCreateWithPriority cudaEventCreate "
    "cudaEventCreateWithFlags cublasCreate_v2 cublasLtCreate cudnnCreate": "(void**p){"
    "*p=handle;return 0;}",
    "cudnnGetVersion": "(){return 91000;}",
    "cudaGetDevice": "(int*d){*d=0;return 0;}",
    "cudaGetDeviceCount": "(int*d){*d=1;return 0;}",
    "cudaMemGetInfo": "(size_t*a,size_t*b){*a=*b=1UL<<34;return 0;}",
    "cudaStreamEndCapture": "(void*s,void**g){*g=malloc(8);return 0;}",
    "cudaStreamIsCapturing": "(void*s,int*d){*d=0;return 0;}",
    # Compute capability 8.0 with 108 multiprocessors, here and in CUDA 13's cudaDeviceProp below.
    "cudaDeviceGetAttribute": "(int*v,int a){*v=a==75?8:a==76?0:a==16?108:1024;return 0;}",
    "cudaGetDeviceProperties": '(char*p){memset(p,0,700);strcpy(p,"stand-in");'
    "*(size_t*)(p+288)=1UL<<34;*(size_t*)(p+296)=49152;int*i=(int*)p;i[76]=65536;i[77]=32;"
    "i[80]=i[81]=i[82]=1024;i[83]=64;i[84]=2147483647;i[85]=i[86]=65535;i[90]=8;i[96]=108;"
    "return 0;}",
}


def _function(name):
    if name.startswith(("cudaGetError", "cublasGetStatus", "cudnnGetError")):
        return f'const char*{name}(){{return "stand-in";}}'
    if name == "__cudaRegisterFatBinary":
        return f"void*{name}(){{return handle;}}"
    bodies = (body for names, body in _BODIES.items() if name in names.split())
    return f"int {name}{next(bodies, '(){return 0;}')}"


def _wanted_functions():
    wanted = defaultdict(set)
    for provider in PROVIDERS:
        needs = subprocess.check_output(["objdump", "-p", provider], text=True)
        for library in re.findall(r"NEEDED +(lib(?:cu|nv)\S+)", needs):
            wanted[library] |= set()
        command = ["nm", "-D", "--undefined-only", "--with-symbol-versions", provider]
        for line in subprocess.check_output(command, text=True).splitlines():
            name, _, library = line.split()[1].partition("@")
            if library.startswith(("libcu", "libnv")):
                wanted[library].add(name)
            elif not library and name.startswith("cu"):
                wanted["libcuda.so.1"].add(name)
            elif not library and re.match("create.*INTERNAL|getInfer|getPlugin|getBuil", name):
                wanted["libnvinfer.so.10"].add(name)
    # cuDNN is opened by name at run time, so its functions are only strings in the library.
    strings = re.findall(rb"(?<=\0)cudnn[A-Z]\w+(?=\0)", PROVIDERS[0].read_bytes())
    return wanted | {"libcudnn.so": {name.decode() for name in strings}}


def build(folder):
    head = ["#include <stdlib.h>", "#include <string.h>", "static char handle[64];"]
    for library, names in _wanted_functions().items():
        (folder / "s.c").write_text("\n".join([*head, *map(_function, sorted(names))]))
        (folder / "s.map").write_text(library + " {global:*;};")
        versions = [] if library == "libcuda.so.1" else ["-Wl,--version-script=s.map"]
        command = ["gcc", "-w", "-shared", "-fPIC", "s.c", "-o", library, f"-Wl,-soname,{library}"]
        subprocess.run([*command, *versions], cwd=folder, check=True)


def ask(folder, *arguments):
    """What this script prints for `arguments`, with the stand-ins that were built in `folder`."""
    settings = os.environ | {"STAND_INS": str(folder), "LD_LIBRARY_PATH": str(folder)}
    return subprocess.check_output([sys.executable, __file__, *arguments], env=settings, text=True)


def _kernels():
    """A line for each operator and range of opsets, with the types of each type variable."""
    import onnx
    import onnxruntime

    types = defaultdict(lambda: defaultdict(set))
    for kernel in onnxruntime.capi.onnxruntime_pybind11_state.get_all_opkernel_def():
        if kernel.provider != CUDA or kernel.domain not in ("", "com.microsoft"):
            continue
        first, last = kernel.version_range
        newest = onnx.defs.onnx_opset_version() if not kernel.domain else 1
        if last > newest:
            # An open range matches only the version of the operator at which it starts.
            later = range(first + 1, newest + 1)
            known = (v for v in later if onnx.defs.has(kernel.op_name, v))
            changes = (
                v for v in known if onnx.defs.get_schema(kernel.op_name, v).since_version == v
            )
            last = next(changes, 100) - 1
        entry = types[f"{kernel.domain}::{kernel.op_name}".removeprefix("::"), first, last]
        for variable, names in kernel.type_constraints.items():
            entry[variable].update(re.findall(r"^tensor\((\w+)\)", "\n".join(names), re.MULTILINE))
    yield f"# onnxruntime-gpu {onnxruntime.__version__}, by `python -m tests.gpu.stand_ins kernels`"
    for (operator, first, last), entry in sorted(types.items()):
        variables = (f"{name}={','.join(sorted(entry[name]))}" for name in sorted(entry))
        yield " ".join([operator, f"{first}-{last}", *variables])


def _placement(path):
    import onnx
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    options = onnxruntime.SessionOptions()
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = f"{folder}/placed.onnx"
        weights = "session.optimized_model_external_initializers_file_name"
        options.add_session_config_entry(weights, "placed.data")
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        session = onnxruntime.InferenceSession(path, options, [CUDA], enable_fallback=False)
        nodes = onnx.load(f"{folder}/placed.onnx", load_external_data=False).graph.node
    placed = {"cuda": Counter(), "cpu": Counter()}
    for part in session.get_provider_graph_assignment_info():
        placed["cuda" if part.ep_name == CUDA else "cpu"].update(
            n.op_type for n in part.get_nodes()
        )
    return placed | {"copies": [n.input[0] for n in nodes if n.op_type.startswith("Memcpy")]}


if __name__ == "__main__":
    if "STAND_INS" not in os.environ:
        with tempfile.TemporaryDirectory() as made:
            build(Path(made))
            print(ask(made, *sys.argv[1:]), end="")
    elif sys.argv[1] == "kernels":
        print(*_kernels(), sep="\n")
    else:
        for model in sys.argv[2:]:
            print(json.dumps({"model": Path(model).name} | _placement(model)))
