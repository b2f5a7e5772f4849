"""Every way in which two sides pass although they do not agree within a few ulps."""

import enum


class Exemption(enum.StrEnum):
    """A report names each one that was used. docs/checking.md gives the reasons."""

    SENSITIVITY = "sensitivity"
    COMPOSED = "composed"
    OVERFLOW = "overflow"
    AS_DEPLOYED = "as-deployed"
    EMPTY_TENSOR = "empty-tensor"
    VENDOR_KERNEL = "vendor-kernel"

    @property
    def meaning(self) -> str:
        return _MEANINGS[self]


_MEANINGS = {
    Exemption.SENSITIVITY: "the sides differ by no more than rounding moves the original itself",
    Exemption.COMPOSED: "the rounding of rewrites that were each checked adds up, to less than "
    "0.1% of any element's scale",
    Exemption.OVERFLOW: "on extreme made-up inputs the original overflows, and those elements "
    "were not compared",
    Exemption.AS_DEPLOYED: "ONNX Runtime's own optimizations change the original's results too, "
    "so the two were compared with them on",
    Exemption.EMPTY_TENSOR: "a fused kernel of ONNX Runtime cannot take an empty batch or "
    "sequence, which the original can; skip that fusion if you need one",
    Exemption.VENDOR_KERNEL: "on extreme made-up inputs, a kernel of the device is less accurate "
    "than its definition",
}
