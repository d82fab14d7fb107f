"""The listener on `client_listen`, which serves AMQP 0-9-1, AMQP 1.0 and the Python client on one port."""
