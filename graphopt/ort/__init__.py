"""The worker process in which ONNX Runtime runs, and the jobs that it is sent.

Nothing here imports onnx, so that the worker starts quickly and stays small.
"""
