"""Fleet management: config pushes, status reports and remote commands, sent as messages on reserved queues."""
