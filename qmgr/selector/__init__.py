"""Message selectors: conditions on a message's headers and properties, in the syntax of JMS 2.0."""

from qmgr.selector.compiler import Selector, compile_selector

__all__ = ["Selector", "compile_selector"]
