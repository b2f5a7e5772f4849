"""Why nodes cannot be drafted, or cannot become part of a graph."""

import onnx_ir as ir


class Decline(Exception):
    """Why a rule leaves a match alone. Return it, or raise it from any depth.

    With `hint`, the report counts the places and prints "<count> <reason>", so word the reason to
    follow a number. A graph rule yields it, and names the place with `at`. A hint gives the
    `flags` that it recommends, and the `opset` if another one is all that it asks for.
    """

    def __init__(
        self,
        reason: str,
        *,
        hint: bool = False,
        at: ir.Node | None = None,
        flags: str = "",
        opset: int | None = None,
    ) -> None:
        super().__init__(reason)
        self.reason, self.hint, self.at = reason, hint, at
        self.flags, self.opset = flags, opset


class MissingOperator(Decline):
    def __init__(self, op_type: str, opset: int) -> None:
        super().__init__(f"opset {opset} has no {op_type}")
        self.op_type = op_type


class InvalidRewrite(Exception):
    """A proposal that cannot be part of a graph, whatever it computes.

    A graph rule may yield one, to have it recorded as a rejection.
    """
