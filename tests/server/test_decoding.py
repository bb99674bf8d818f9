import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from serving import fields, silicon

from atomjit.server.decoding import Document
from atomjit.server.limits import Limits
from atomjit.server.parsing import parse_batch, parse_structure
from atomjit.server.replies import Refusal
from atomjit.support.errors import TooLargeError

TEXT = st.text('"\\[]{},\né😀a')
VALUES = st.recursive(
    st.none() | st.integers() | TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=12
)


@given(st.lists(VALUES), st.booleans())
def test_batch_read_entry_by_entry_is_what_json_reads(entries, escaped):
    document = Document(json.dumps({"structures": entries}, ensure_ascii=escaped).encode(), Limits(max_depth=99))
    outline, spans = document.outline()
    assert [type(each) for each in outline["structures"]] == [type(each) for each in entries]
    assert list(map(document.entry, spans)) == [each for each in entries if isinstance(each, list | dict)]


@pytest.mark.parametrize(
    "fault", ['{"a": [1,\n2]} {}]}', '{"a": [1,\n2 3]}]}', '{"a": [1]},\n{}', "[{]}]}", '{"a": "]}']
)
def test_syntax_error_in_a_batch_is_refused(fault):
    with pytest.raises(Refusal, match="not valid JSON"):
        parse_batch(('{"structures": [' + fault).encode(), Limits())


def test_syntax_error_in_a_batch_keeps_its_place():
    for text in ('{"structures": [{"a": [1,\n2]} {}]}', '{"structures": [{},\n{"a": [1,\n2 3]}]}'):
        with pytest.raises(ValueError) as expected:
            json.loads(text)
        with pytest.raises(Refusal) as refusal:
            parse_batch(text.encode(), Limits())
        assert str(expected.value) in str(refusal.value)


@pytest.mark.parametrize("unit", ["[[[[]]]]", "{}", '"ab"', "[0,0,0]"])
def test_body_of_many_values_is_refused_before_they_are_made(unit):
    many = f"[{','.join([unit] * 300_000)}]"
    tracemalloc.start()
    try:
        with pytest.raises(TooLargeError, match="--max-atoms"):
            parse_structure(many.encode(), Limits())
        with pytest.raises(TooLargeError, match="--max-batch"):
            parse_batch(f'{{"structures": {many}}}'.encode(), Limits())
        bad, good = parse_batch(f'{{"structures": [{many}, {json.dumps(fields(silicon()))}]}}'.encode(), Limits())
        assert tracemalloc.get_traced_memory()[1] < 14 * len(many)
    finally:
        tracemalloc.stop()
    assert isinstance(bad, TooLargeError)
    assert good.atoms == silicon()
