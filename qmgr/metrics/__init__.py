"""A node's metrics: `node` takes a snapshot on the event loop, and `exposition` renders it in any thread."""
