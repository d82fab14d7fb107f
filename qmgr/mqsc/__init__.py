"""IBM MQ's command language. Definitions edit the network file, and the other commands act on the running node."""
