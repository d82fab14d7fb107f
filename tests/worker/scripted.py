"""Handlers that run the command in a message's body, and append what they did to the file "events"."""

import asyncio
import json
import os
import sys
import time
from pathlib import Path

import qmgr

app = qmgr.App("erp")
on_asyncio = qmgr.App("erp")
on_trio = qmgr.App("erp", async_library="trio")


def record_event(event, message):
    line = {"event": event, "id": message.id, "attempt": message.attempt, "pid": os.getpid(), "size": len(message.body)}
    with open("events", "a") as events:
        events.write(json.dumps(line) + "\n")


@app.incoming("urgent")
@app.incoming("job")
@on_asyncio.incoming("urgent")
@on_trio.incoming("urgent")
def run_script(message):
    record_event("began", message)
    match message.body.decode().split():
        case ["wait", flag_name]:
            while not Path(flag_name).exists():
                time.sleep(0.005)
        case ["raise"]:
            raise ValueError("нет товара")
        case ["exit"]:
            sys.exit(3)
        case ["die"]:
            os._exit(9)
        case ["until", attempt] if message.attempt < int(attempt):
            raise qmgr.Retry(delay=0)
        case ["later"]:
            raise qmgr.Retry(reason="no product yet")
        case ["return"]:
            return b"stray"
        case ["map", local]:
            app.map_id("product", "p", local)
        case ["ask"]:
            return qmgr.Reply("answer", app.local_id("product", "p").encode())
    record_event("ended", message)
    return None


@app.incoming("off", enabled=False)
def handle_disabled_class(message):
    record_event("began", message)


@app.outgoing("Thing")
def build_publications(registration):
    record_event("began", registration)
    for number, message_class in enumerate(registration.body.decode().split()):
        if message_class == "raise":
            raise KeyError(4711)
        yield qmgr.Publication(message_class, b"%d" % number, headers={"n": number}, priority=5)


@app.outgoing("Keyed")
def publish_with_dedupe_key(registration):
    dedupe_key, body = registration.body.split()
    return qmgr.Publication("answer", body, dedupe_key=dedupe_key.decode())


def register_async_handlers(app, sleep):
    @app.incoming("job")
    async def reply_after_flag(message):
        record_event("began", message)
        while not Path("gate").exists():
            await sleep(0.005)
        if message.body == b"raise":
            raise ValueError("async")
        await app.map_id_async("seen", message.id, "yes")
        return qmgr.Reply("answer", (await app.local_id_async("seen", message.id)).encode())

    @app.outgoing("Thing")
    async def build_publications(registration):
        await sleep(0)
        yield qmgr.Publication("answer", registration.body)


register_async_handlers(on_asyncio, asyncio.sleep)
register_async_handlers(on_trio, lambda seconds: sys.modules["trio"].sleep(seconds))
