"""Export Whisper's decoder as Optimum does, with inputs from real decoding steps.

    python benchmarks/corpus/whisper.py DIR

Writes whisper_step (the decoder with a past) and whisper_merged (first step and later steps in the
two branches of an If), each with its .npz. Needs an environment with optimum-onnx, torch and
onnxruntime, since Optimum holds transformers at an older version than the other models use.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime as ort
from optimum.exporters.onnx import main_export

folder = Path(sys.argv[1])
with tempfile.TemporaryDirectory() as made:
    main_export(
        "openai/whisper-tiny",
        made,
        task="automatic-speech-recognition-with-past",
        do_validation=False,
    )
    mel = 0.3 * np.random.default_rng(0).standard_normal((1, 80, 3000), np.float32)
    [heard] = ort.InferenceSession(f"{made}/encoder_model.onnx").run(None, {"input_features": mel})
    for name, file in (
        ("whisper_step", "decoder_with_past_model"),
        ("whisper_merged", "decoder_model_merged"),
    ):
        shutil.copyfile(f"{made}/{file}.onnx", folder / f"{name}.onnx")

merged = ort.InferenceSession(folder / "whisper_merged.onnx")
first = {
    i.name: np.zeros((1, 6, 0, 64), np.float32) for i in merged.get_inputs() if "past" in i.name
}
first |= {
    "input_ids": np.array([[50258, 50259, 50359, 50363]]),
    "encoder_hidden_states": heard,
    "use_cache_branch": np.array([False]),
}
first |= {i.name: np.arange(4) for i in merged.get_inputs() if i.name == "cache_position"}
logits, *present = merged.run(None, first)
step = {
    o.name.replace("present", "past_key_values"): value
    for o, value in zip(merged.get_outputs()[1:], present, strict=False)
}
step |= {"input_ids": logits[:, -1:].argmax(-1), "cache_position": np.array([4])}
np.savez(folder / "whisper_merged.npz", **first)
np.savez(
    folder / "whisper_step.npz",
    **{
        i.name: step[i.name]
        for i in ort.InferenceSession(folder / "whisper_step.onnx").get_inputs()
    },
)
