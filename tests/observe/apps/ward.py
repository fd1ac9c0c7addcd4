"""A service whose calls can be held up, and whose module and weights a test rewrites."""

import logging
import os
import time
from pathlib import Path

import aiotensor as at

service = at.Service()
weights = None


def until_exists(name):
    Path(f"{name}.waiting").touch()
    while not os.path.exists(name):
        time.sleep(0.01)


def load():
    global weights
    until_exists("weights")
    weights = int(Path("weights").read_text())
    logging.getLogger("ward").info("loaded %d", weights)
    logging.getLogger("ward").debug("a detail")


@service.expose
@at.offload
def predict(argument=None):
    return weights


@service.expose
@at.batched(max_size=3, max_wait=60)
def shout(texts):
    return [text.upper() for text in texts]


@service.expose
def fail(text):
    raise ValueError(text)


service.expose(until_exists, name="block_loop")
service.expose(at.offload(until_exists), name="block_thread")
