"""Writes the generated pages of docs/reference/ from the code: python -m scripts.reference"""

from pathlib import Path
from typing import Final

from scripts.reference import commands, errors, network_file, python

OUTPUT_DIRECTORY: Final = Path(__file__).parents[2] / "docs" / "reference"
_NOTICE: Final = "<!-- Written by `python -m scripts.reference`. Change the code, and run that again. -->"


def render_pages() -> dict[Path, str]:
    """Return the text of each generated page, by its path."""
    generators = {"commands": commands, "network-file": network_file, "errors": errors, "python": python}
    return {
        OUTPUT_DIRECTORY / f"{name}.md": "\n\n".join([_NOTICE, *generator.iter_paragraphs()]) + "\n"
        for name, generator in generators.items()
    }
