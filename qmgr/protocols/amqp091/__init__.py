"""AMQP 0-9-1 with RabbitMQ's extensions: a sans-I/O translation between frames and `qmgr.protocols.amqp`."""
