"""Feeds invalid input to a real broker in this process. Hypothesis and atheris share the targets."""
