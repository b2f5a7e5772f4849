- id: graphopt-build
  name: graphopt build
  description: Optimize the configured ONNX models, and fail if one does not pass its gates.
  entry: graphopt build
  language: python
  always_run: true
  pass_filenames: false

- id: graphopt-check
  name: graphopt build --check
  description: Fail if an optimized ONNX model is missing or stale.
  entry: graphopt build --check
  language: python
  always_run: true
  pass_filenames: false
