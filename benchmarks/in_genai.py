"""Time folders in onnxruntime-genai, in turns. It runs in that package's own environment.

python in_genai.py THREADS LENGTH[,LENGTH] ROUNDS FOLDER ...

Prints, as JSON, the seconds to the first token and for each further one, by length and folder.
"""

import json
import os
import sys
import time

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import numpy as np
import onnxruntime_genai as og

STEPS = 48


def load(folder: str, threads: int) -> og.Model:
    config = og.Config(folder)
    # A model's threads would spin on into the turn of the next one.
    options = {"intra_op_num_threads": threads, "session.force_spinning_stop": "1"}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
    return og.Model(config)


def started(model: og.Model, length: int) -> tuple[og.Generator, float]:
    params, longest = og.GeneratorParams(model), length + STEPS + 2
    params.set_search_options(max_length=longest, min_length=longest, do_sample=False)
    generator = og.Generator(model, params)
    start = time.perf_counter()
    generator.append_tokens(np.random.default_rng(0).integers(100, 9000, length, np.int32))
    generator.generate_next_token()
    return generator, time.perf_counter() - start


def step(generator: og.Generator) -> float:
    start = time.perf_counter()
    generator.generate_next_token()
    return time.perf_counter() - start


def race(models: list[og.Model], length: int) -> np.ndarray:
    """A model takes a few steps in a row, so that the CPU's cache is as warm as in a server."""
    generators, firsts = zip(*(started(model, length) for model in models), strict=True)
    turns = [[[step(each) for _ in range(8)] for each in generators] for _ in range(STEPS // 8)]
    return np.column_stack([firsts, np.median(turns, axis=(0, 2))])


def main() -> None:
    threads, lengths, rounds, *folders = sys.argv[1:]
    models, found = [load(folder, int(threads)) for folder in folders], {}
    race(models, 8)
    for length in lengths.split(","):
        seconds = np.median([race(models, int(length)) for _ in range(int(rounds))], axis=0)
        found[length] = seconds.tolist()
    print(json.dumps(found))


if __name__ == "__main__":
    main()
