"""The statuses in a message's lifecycle."""

from enum import StrEnum


class Status(StrEnum):
    """The status of one copy of a message."""

    #: Outgoing: registered, not yet published. Incoming: no consumer is attached.
    NEW = "new"
    AWAITING_SEND = "awaiting_send"
    SENT = "sent"
    AWAITING_PROCESSING = "awaiting_processing"
    PROCESSING = "processing"
    PROCESSED = "processed"
    ERROR = "error"
    NO_HANDLER = "no_handler"
    CANCELLED = "cancelled"
