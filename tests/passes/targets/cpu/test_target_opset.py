import graphopt
from tests.support import normal, parse, run


def test_the_opset_is_raised_only_as_far_as_there_are_kernels():
    """ONNX Runtime has no RandomNormalLike from opset 22 on."""
    model = parse(
        """g (float[N] x) => (float[N] y) {
            noise = RandomNormalLike(x) s = Softplus(noise) t = Tanh(s) y = Mul(noise, t) }"""
    )
    result = graphopt.optimize(model, target="ort-cpu")
    assert run(result.model, {"x": normal(3)})[0].shape == (3,)
    assert result.report.after.opset == 21
    assert any("no higher than 21" in note for note in result.report.notes)
