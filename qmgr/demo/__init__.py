"""`qmgr demo`: runs two nodes, crashes one, and verifies delivery."""
