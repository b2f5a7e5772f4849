import pytest
from graphopt_example import EXPAND_POWERS

from graphopt.testing import assert_does_not_fire, assert_fires, operators, parse


def power(exponent, element="float"):
    return parse(f"""
        g ({element}[N,4] x) => ({element}[N,4] y) <{element} exponent = {{{exponent}}}> {{
          y = Pow(x, exponent)
        }}""")


def test_a_cube_becomes_two_products():
    assert operators(assert_fires(EXPAND_POWERS, power(3))) == {"Mul": 2}


@pytest.mark.parametrize("model", [power(2.5), power(4), power(2, "int64")])
def test_other_powers_stay(model):
    assert_does_not_fire(EXPAND_POWERS, model)


def test_the_option_allows_higher_powers():
    result = assert_fires(EXPAND_POWERS, power(4), pass_options={"expand-powers.highest": 4})
    assert operators(result) == {"Mul": 3}
