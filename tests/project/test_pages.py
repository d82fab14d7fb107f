"""Every example in the repository's Markdown is run or marked as skipped, and every link and command exists."""

import os
import re
import sys
from shlex import join

import click
import pytest

from qmgr.cli import cli
from tests.harness.pages import BLOCK, ROOT, RUNNABLE, SKIP_MARKS, read_blocks, run_page

OTHER_LANGUAGES = {"", "text", "toml", "json", "yaml", "ini", "mqsc", "mermaid", "promql", "java"}


def _iter_markdown_paths():
    for directory, subdirectories, files in os.walk(ROOT):
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
        yield from (os.path.relpath(f"{directory}/{name}", ROOT) for name in files if name.endswith(".md"))


def _find_untested_pages(pages):
    test_source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "tests").rglob("test_*.py"))
    tested_pages = set(re.findall(r'run_page\(\s*"([^"]+)"', test_source))
    return [page for page in pages if page not in tested_pages and any(block.is_run for block in read_blocks(page))]


PAGES = sorted(_iter_markdown_paths())


def iter_block_errors(page):
    for mark, language, text in read_blocks(page):
        if language not in RUNNABLE | OTHER_LANGUAGES or (not language and re.match(r"\$|qmgr |python ", text)):
            yield f"Label this block as one of {sorted(RUNNABLE)}, or as text: {text}"
        elif mark.startswith("run by: "):
            test = ROOT / mark.removeprefix("run by: ")
            if not test.is_file() or os.path.basename(page) not in test.read_text(encoding="utf-8"):
                yield f"{test} does not read {page}"
        elif mark and mark not in SKIP_MARKS and not mark.startswith("file: "):
            yield f"`{mark}` is not one of {SKIP_MARKS}"
    if indented_command := re.search(r"\n\n {4,}(\$|qmgr|python|sudo) .*", _read_prose(page)):
        yield f"Move this indented command into a fenced block: {indented_command[0].strip()}"


def iter_command_errors(page):
    """Yield an error for each unknown command or option in the inline code of `page`."""
    for span in re.findall(r"`(qmgr [^`]*)`", _read_prose(page)):
        ctx = click.Context(cli)
        words = iter(re.findall(r"[^\s\[\]]+", span)[1:])
        for word in words:
            command = ctx.command
            options = {flag: option for option in command.get_params(ctx) for flag in option.opts}
            if re.fullmatch(r"--?[a-z][a-z-]*", word) and word != "--help":
                if word not in options:
                    yield f"`{span}` has no {word}"
                elif not options[word].is_flag:
                    next(words, None)
            elif isinstance(command, click.Group) and re.fullmatch(r"[a-z]+", word):
                if word not in command.list_commands(ctx):
                    yield f"`{span}` has no {word}"
                    break
                ctx = click.Context(command.get_command(ctx, word), ctx)
            elif isinstance(command, click.Group):
                break


def iter_link_errors(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", _read_prose(page)):
        target = (ROOT / page).parent / path if path else ROOT / page
        if not target.exists():
            yield f"The link target {path} does not exist"
        elif anchor and anchor not in _read_anchors(target):
            yield f"{target.name} has no heading {anchor}"


def _read_prose(page):
    return BLOCK.sub("", (ROOT / page).read_text(encoding="utf-8"))


def _read_anchors(page):
    headings = re.findall(r"^#+ (.*)", _read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def list_errors(page):
    return [*iter_block_errors(page), *iter_command_errors(page), *iter_link_errors(page)]


@pytest.mark.parametrize("page", PAGES)
def test_blocks_commands_and_links_are_valid(page):
    assert not list_errors(page)


def test_every_unmarked_example_has_a_test():
    assert not _find_untested_pages(PAGES), "Call run_page on these in a test, or mark their blocks."


@pytest.mark.slow
def test_cli_examples_succeed(tmp_path):
    assert len(run_page("docs/reference/cli.md", tmp_path)) == 5


def test_index_links_to_every_page():
    assert "](docs/README.md)" in _read_prose("README.md")
    linked_pages = {f"docs/{path}" for path in re.findall(r"\]\(([^)#]*)", _read_prose("docs/README.md"))}
    assert [page for page in PAGES if page.startswith("docs/") and page not in linked_pages] == ["docs/README.md"]


@pytest.mark.slow
def test_readme_examples_succeed(tmp_path):
    # The current environment replaces .venv, and one small test module replaces the suite.
    make = ["make", "-C", str(ROOT), "-o", ".venv/with-qmgr", "-o", ".venv/with-test"]
    make += [f"BIN={os.path.dirname(sys.executable)}", "ARGS=-n0 -p no:cacheprovider tests/config/test_units.py"]
    make_output, _, get_output, python_output, _ = run_page(
        "README.md", tmp_path, before=f'make() {{ command {join(make)} "$@"; }}'
    )
    assert " passed" in make_output
    assert get_output == "two teas"
    assert python_output == """till1 b'{"item": "tea"}'\n"""


@pytest.mark.parametrize(
    "text",
    [
        "```sh\nfalse\ntrue\n```",
        "1. Indented:\n\n   ```sh\n   false\n   ```",
        "```console\n$ echo a\nb\n```",
        "```python\nraise SystemExit(1)\n```",
    ],
)
def test_failing_example_is_detected(tmp_path, text):
    page = tmp_path / "page.md"
    page.write_text(f"{text}\n")
    assert _find_untested_pages([page]) == [page]
    with pytest.raises(AssertionError):
        run_page(page, tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "<!-- not run: too hard -->\n```sh\nfalse\n```",
        "<!-- run by: tests/conftest.py -->\n```sh\nfalse\n```",
        "```bash\nfalse\n```",
        "```\nqmgr status\n```",
        "Run:\n\n    qmgr status",
        "`qmgr -n HQ channel halt X`",
        "`qmgr status [--loud]`",
        "[a](missing.md)",
        "# Title\n[a](#other)",
    ],
)
def test_invalid_block_command_or_link_is_detected(tmp_path, text):
    page = tmp_path / "page.md"
    page.write_text(f"{text}\n")
    assert len(list_errors(page)) == 1
