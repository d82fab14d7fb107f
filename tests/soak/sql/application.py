"""The applications, which are processes that can be killed at any point and continue from their database.

`write STREAM ROW_COUNT DEADLINE` inserts outbox rows at a pace that ends at the Unix time DEADLINE. `read` moves the
inbox's rows to the table `received`. The environment variable DATABASE has the URL.
"""

import os
import random
import sys
import time

import sqlalchemy as sa

from tests.harness.databases import Database

ROLLED_BACK_BODY = b"rolled back"
MAX_TRANSACTION_ROWS = 100
APPLICATION_DDL = (
    "CREATE TABLE streams (name VARCHAR(50) PRIMARY KEY, row_count INTEGER NOT NULL)",
    "CREATE TABLE received (inbox_id BIGINT NOT NULL, stream VARCHAR(50), body VARCHAR(200))",
)
STREAMS = sa.table("streams", sa.column("name"), sa.column("row_count"))
RECEIVED = sa.table("received", sa.column("inbox_id"), sa.column("stream"), sa.column("body"))
OUTBOX = sa.table("qmgr_outbox", sa.column("message_class"), sa.column("ordering_key"), sa.column("body"))
INBOX = sa.table("qmgr_inbox", sa.column("id"), sa.column("ordering_key"), sa.column("body"))


def format_body(stream, sequence):
    return f"order {sequence} of {stream}"


def write_rows(connection, stream, row_count, deadline):
    """Commit or roll back one transaction. Returns False once the stream is complete."""
    is_stream = STREAMS.c.name == stream
    start = connection.scalar(sa.select(STREAMS.c.row_count).where(is_stream).with_for_update())
    if start == row_count:
        return False
    end = min(start + random.randint(1, MAX_TRANSACTION_ROWS), row_count)
    is_rolled_back = random.random() < 0.2
    bodies = [
        ROLLED_BACK_BODY if is_rolled_back else format_body(stream, index).encode() for index in range(start, end)
    ]
    connection.execute(STREAMS.update().where(is_stream).values(row_count=end))
    connection.execute(
        OUTBOX.insert(), [{"message_class": "order", "ordering_key": stream, "body": body} for body in bodies]
    )
    duration = max(deadline - time.time(), 0) * (end - start) / (row_count - start)
    # Meanwhile, the other stream's later ids commit first.
    time.sleep(duration * 0.2)
    if is_rolled_back:
        connection.rollback()
    else:
        connection.commit()
        time.sleep(duration * 0.6)
    return True


def read_rows(connection):
    """Process and delete the inbox's first rows."""
    rows = connection.execute(sa.select(INBOX).order_by(INBOX.c.id).limit(900)).all()
    if rows:
        values = [{"inbox_id": row_id, "stream": stream, "body": body.decode()} for row_id, stream, body in rows]
        connection.execute(RECEIVED.insert(), values)
        # Another reader may have been killed with its commit under way.
        if connection.execute(INBOX.delete().where(INBOX.c.id.in_([row.id for row in rows]))).rowcount < len(rows):
            connection.rollback()
    connection.commit()
    time.sleep(0 if len(rows) == 900 else 0.1)
    return True


def main(role, *arguments):
    url = os.environ["DATABASE"]
    database = Database(url.partition(":")[0], url)
    while True:
        try:
            with database.engine.connect() as connection:
                if role == "read":
                    while read_rows(connection):
                        pass
                while write_rows(connection, arguments[0], int(arguments[1]), float(arguments[2])):
                    pass
                return
        except sa.exc.DBAPIError:
            time.sleep(0.2)


if __name__ == "__main__":
    main(*sys.argv[1:])
