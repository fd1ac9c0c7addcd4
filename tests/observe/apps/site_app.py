"""A FastAPI application in front of a pool, for uvicorn to run."""

import asyncio
import os
from contextlib import asynccontextmanager

import torch
from fastapi import BackgroundTasks, FastAPI, Request

import aiotensor as at
from aiotensor.asgi import Middleware

service = at.Service()
events = []


@service.expose
async def wait(name):
    events.append(f"{name} began")
    try:
        await asyncio.Event().wait()
    finally:
        events.append(f"{name} ended")


@asynccontextmanager
async def lifespan(app):
    async with at.serve(service) as server, at.connect(server.address) as app.state.peer:
        print("started", os.getpid(), flush=True)
        yield
    print("stopped", os.getpid(), flush=True)


app = FastAPI(lifespan=lifespan)
app.add_middleware(Middleware)


@app.get("/events")
async def seen():
    return events


@app.post("/wait")
async def waiting(request: Request, name: str, timeout: float = 60):
    await request.body()
    with torch.no_grad():
        await at.rpc_call(app.state.peer.with_options(timeout=timeout), wait, name)


@app.get("/grad")
async def grad():
    return torch.is_grad_enabled()


@app.get("/later")
async def later(tasks: BackgroundTasks):
    async def note():
        await asyncio.sleep(0.05)
        events.append("background")

    tasks.add_task(note)


@app.get("/fail/{name}")
async def fail(name: str):
    raise getattr(at, name)("at unix:///private/path")
