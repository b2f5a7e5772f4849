"""A test that needs a provider skips where that does not run, unless it is required there."""

import os

import pytest

import graphopt
from graphopt.ort.providers import choose_provider


def _require(provider):
    try:
        choose_provider(provider)
    except graphopt.UncheckedError as error:
        required = os.environ.get(f"GRAPHOPT_REQUIRE_{provider.upper()}") == "1"
        (pytest.fail if required else pytest.skip)(str(error))


@pytest.fixture(scope="session")
def cuda():
    _require("cuda")


@pytest.fixture(scope="session")
def webgpu():
    _require("webgpu")
