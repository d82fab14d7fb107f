"""Writes the generated pages."""

from scripts.reference import render_pages

for path, text in render_pages().items():
    path.write_text(text, encoding="utf-8")
