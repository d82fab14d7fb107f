"""The result types, their evaluation against targets, and their rendering."""
