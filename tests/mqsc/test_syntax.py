import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qmgr.errors import BadRequest
from qmgr.mqsc.script import iter_commands
from qmgr.mqsc.syntax import Statement, parse_statement


def parse_statements(script):
    return [parse_statement(source, "HQ") for source in iter_commands(script.split("\n"))]


@pytest.mark.parametrize(
    "script",
    [
        "DEFINE QLOCAL(Q.HQ) DESCR('It''s (a) b;') REPLACE",
        "def ql(q.hq) descr('It''s (a) b;') replace;",
        "  DEF,QL ( 'Q.HQ  ' ),,DESCR\t('It''s (a) b;')REPLACE ; * why",
        "DEF QL(Q.+QMNAME+) +  \n* ALTDATE(x) +\n\n   DESCR('It''s (a+\n     ) b;') RE+\n  PLACE",
        "DEF QL(Q.HQ) DESCR('It''s (a)-\n b;') REPLACE +\n;",
    ],
)
def test_every_spelling_gives_the_same_statement(script):
    assert parse_statements(script) == [
        Statement(1, "DEFINE", "QLOCAL", "Q.HQ", {"DESCR": ("It's (a) b;",), "REPLACE": ()})
    ]


def test_quotes_preserve_case_and_command_has_its_first_line_number():
    statements = parse_statements("* note +\n\nDIS QL('Заказ') +\n ALL\n  * note\nDIS CHS(+\n  *)")
    assert [(statement.line, statement.name) for statement in statements] == [(3, "Заказ"), (6, "*")]


@pytest.mark.parametrize(
    ("script", "expected_error"),
    [
        ("DEFI QL(A)", "Did you mean DEFINE"),
        ("DEF QLOCL(A)", "Did you mean QLOCAL"),
        ("DEF", "needs an object"),
        ("MAXDEPTH(5)", "lack its +"),
        ("DEF QL(A) +", "may be truncated"),
        ("DEF QL('A)", "quote is not closed"),
        ("DEF QL(A", "bracket is not closed"),
        ("DEF QL(A B)", "one name"),
        ('DEF QL("A")', "plain ' only"),
        ("DEF QL(‘A’)", "plain ' only"),
        ("DEF CHL(A) CONNAME(h(1))", "must be quoted"),
        ("DEF QL(A); DEF QL(B)", "new line"),
        ("DEF QL(A) REPLACE NOREPLACE", "given twice"),
        ("DEF QL(A) DESCR('" + "x" * 40000 + "')", "longer than"),
    ],
    ids=lambda text: text[:30],
)
def test_syntax_error_names_the_remedy(script, expected_error):
    with pytest.raises(BadRequest) as exc_info:
        parse_statements(script)
    assert expected_error in str(exc_info.value)


@settings(deadline=None, derandomize=True)
@given(st.text(st.characters(codec="ascii", exclude_characters="\n\r")))
def test_quoted_text_is_preserved(text):
    (statement,) = parse_statements("DEF QL(A) DESCR('{}')".format(text.replace("'", "''")))
    assert statement.parameters["DESCR"] == (text,)
