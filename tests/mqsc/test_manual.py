import re
from pathlib import Path

from qmgr.config import list_warnings, parse_network

DOCS = Path(__file__).parents[2] / "docs"


def read_block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[1]


def test_documented_script_gives_documented_report(runner):
    runner.path.write_text(read_block("concepts/network-file.md", "toml"))
    assert list_warnings(parse_network(runner.path.read_text(), runner.path)) == []
    assert runner.invoke(read_block("how-to/from-ibm-mq.md", "mqsc")).stdout.startswith(
        read_block("how-to/from-ibm-mq.md", "text")
    )
