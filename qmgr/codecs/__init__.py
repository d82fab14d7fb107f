"""The encodings of AMQP 0-9-1 and AMQP 1.0 messages, and the conversions between them and native messages."""
