import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qmgr.config.document import Document

HEADER_TOML = '''\
# one
[nodes.A]  # two
note = """
[nodes.FAKE]
# three"""

# four
[nodes.B]
x = 1

[nodes.A.queues.Q]
x = 1
'''
INLINE_TOML = "# one\nnodes = { A = { x = 1, queues = { Q = { x = 1 } } }, B = {} }\n# four\n"
DOTTED_TOML = "# one\n[nodes]\nA.x = 1\nB = { x = 1 }\nA.queues.Q.x = 1\nA.queues.Q.y = 1\nA.queues.R.x = 1\n# four\n"
MIXED_TOML = "# one\n[nodes.A]\nqueues.Q = { x = 1 }\n\n# four\n[nodes.B.queues]\nQ.x = 1\n"

nodes = st.sampled_from([("nodes", "A"), ("nodes", "B"), ("nodes", "Ц.1")])
paths = nodes | st.builds(lambda node, queue: (*node, "queues", queue), nodes, st.sampled_from(["Q", "R"]))
values = st.dictionaries(st.sampled_from(["x", "y"]), st.sampled_from([None, 2, 'a"\\\n\x1b\x7fб', ["z"]]))


def remove_empty_tables(table):
    pruned_table = {
        key: remove_empty_tables(value) if isinstance(value, dict) else value for key, value in table.items()
    }
    return {key: value for key, value in pruned_table.items() if value != {}}


@pytest.mark.parametrize(
    "text", [HEADER_TOML, INLINE_TOML, DOTTED_TOML, MIXED_TOML], ids=["headers", "inline", "dotted", "mixed"]
)
@settings(deadline=None, max_examples=60, derandomize=True)
@given(steps=st.lists(st.tuples(paths, st.none() | values), max_size=5))
def test_edits_are_equivalent_in_every_table_syntax(text, steps):
    document, model = Document(text), tomllib.loads(text)
    assert document.text == text
    for path, change in steps:
        table = model
        for key in path:
            table = table.setdefault(key, {})
        if change is None:
            document.delete_table(path)
            table.clear()
            assert document.get_table(path) is None
        else:
            document.update_table(path, change)
            table.update(change)
            for key in [key for key in table if table[key] is None]:
                del table[key]
            assert document.get_table(path) is not None
        assert remove_empty_tables(tomllib.loads(document.text)) == remove_empty_tables(model)
    assert "# one\n" in document.text
    assert "# four\n" in document.text


def test_new_table_follows_its_siblings_and_comments_stay_attached():
    document = Document("[nodes.A]\nx = 1  # why\n# y = 2\n\n# About B\n[nodes.B]\n")
    document.update_table(("nodes", "A", "queues", "Q"), {"z": 3})
    document.update_table(("nodes", "A"), {"x": 5})
    assert document.text == "[nodes.A]\nx = 5  # why\n# y = 2\n\n[nodes.A.queues.Q]\nz = 3\n\n# About B\n[nodes.B]\n"
    document.delete_table(("nodes", "A", "queues", "Q"))
    assert document.text == "[nodes.A]\nx = 5  # why\n# y = 2\n\n# About B\n[nodes.B]\n"


@pytest.mark.parametrize(
    "text", ["routes = [\n  { n = 1 },\n  { n = 2 },\n]\n", "[[routes]]\nn = 1\n[[routes]]\nn = 2"]
)
def test_array_of_tables_is_edited_in_both_syntaxes(text):
    document = Document(text)
    document.append_table("routes", {"n": 3})
    document.remove_table("routes", 0)
    assert tomllib.loads(document.text) == {"routes": [{"n": 2}, {"n": 3}]}


@pytest.mark.parametrize("change", [{"x": None, "y": None}, {"x": None, "y": 2}])
def test_table_of_dotted_keys_survives_removal_of_its_keys(change):
    document, path = Document(DOTTED_TOML), ("nodes", "A", "queues", "Q")
    document.update_table(path, change)
    expected = {key: value for key, value in change.items() if value is not None}
    assert tomllib.loads(document.text)["nodes"]["A"]["queues"]["Q"] == expected
