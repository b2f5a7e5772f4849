# graphopt skips what is up to date by itself, so `models` can run every time.
.PHONY: models
models:
	graphopt build

# One model, without a configuration file. A failed run leaves the target as it was.
dist/%.onnx: models/%.onnx
	graphopt optimize $< -o $@ --strict --quiet
