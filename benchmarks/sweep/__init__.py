"""Times every feature through every interface, at a base size and at ten times that size."""
