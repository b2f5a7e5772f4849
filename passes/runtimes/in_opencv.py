"""OpenCV's dnn module."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import cv2


def version() -> str:
    return str(cv2.__version__)


def load(path: str, settings: Any) -> Callable[[dict[str, Any]], Any]:
    cv2.setNumThreads(settings.threads)
    net = cv2.dnn.readNetFromONNX(path)

    def run(feeds: dict[str, Any]) -> Any:
        for name, array in feeds.items():
            net.setInput(array, name)
        return list(net.forward(settings.outputs))

    return run
