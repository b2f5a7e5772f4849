import itertools

import onnx
import pytest

from graphopt import InputError
from graphopt.files.load import load
from graphopt.graph.schemas import signature
from graphopt.opset.conversion import OLDEST_OPSET, at_opset
from graphopt.opset.table import ML, TABLE, Version
from graphopt.testing import parse

VERSIONS = sorted(
    (schema.domain, schema.name, schema.since_version)
    for schema in onnx.defs.get_all_schemas_with_history()
    if schema.domain in ("", ML)
)
CHANGES = [
    new
    for old, new in itertools.pairwise(VERSIONS)
    if old[:2] == new[:2] and (new[0] or new[2] > OLDEST_OPSET)
]


def test_every_change_of_an_operator_has_an_entry():
    assert [change for change in CHANGES if change not in TABLE] == []


def test_every_entry_is_a_version_of_an_operator():
    newest = onnx.defs.onnx_opset_version()
    assert [key for key in TABLE if key not in VERSIONS and key[2] <= newest] == []


def test_a_version_without_a_step_up_keeps_attributes_and_their_defaults():
    for domain, op_type, opset in CHANGES:
        if TABLE[domain, op_type, opset].up is Version().up:
            old, new = (signature(op_type, domain, each) for each in (opset - 1, opset))
            assert old.attribute_types.keys() <= new.attribute_types.keys(), (op_type, opset)
            assert old.defaults.items() <= new.defaults.items(), (op_type, opset)
            assert not new.is_deprecated


@pytest.mark.parametrize(("own", "asked"), [(13, 14), (14, 13)])
def test_a_version_without_an_entry_is_refused_by_name(own, asked, monkeypatch):
    monkeypatch.delitem(TABLE, ("", "Relu", 14))
    model = load(parse("g (float[2] x) => (float[2] y) { [act] y = Relu(x) }", own))
    with pytest.raises(InputError, match=r"Relu node 'act' .* does not know its version 14"):
        at_opset(model, asked)
