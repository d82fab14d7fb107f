"""A small driver for each system that is measured."""
