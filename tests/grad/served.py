"""What the tests' server processes offer. Each has weights of its own, which any can compute."""

import asyncio
import os
import signal
import threading
import weakref

import torch

import aiotensor as at

WIDTH = 3
service = at.Service()
here = {"peers": {}, "hidden": []}


def weights_of(process):
    seeded = torch.Generator().manual_seed(process)
    shape = WIDTH, WIDTH
    return [torch.randn(shape, generator=seeded).double().requires_grad_() for _ in range(3)]


def sample(seed=0, rows=2):
    seeded = torch.Generator().manual_seed(100 + seed)
    return torch.randn(rows, WIDTH, generator=seeded).double().requires_grad_()


def layer(x, weight):
    return (x @ weight).tanh()


async def peer_at(address):
    if address not in here["peers"]:
        here["peers"][address] = asyncio.ensure_future(at.connect(address, timeout=30))
    return (await here["peers"][address]).with_options(grad=True)


# A program is a list of steps, each of which adds values: see `test_random.py`.


def local_step(step, values, weights):
    left, right, weight = step["of"]
    left, right = values[left % len(values)], values[right % len(values)]
    return left + right if weight == len(weights) else layer(left, weights[weight]) * right


def nest(values):
    return {"first": (values[0], "text"), "rest": [[each] for each in values[1:]]}


def unnest(nested):
    return [nested["first"][0], *(each for [each] in nested["rest"])]


async def run_steps(steps, values, weights, call):
    for step in steps:
        if "to" in step:
            given = [values[index % len(values)] for index in step["given"]]
            values = values + await call(step, given)
        else:
            values = [*values, local_step(step, values, weights)]
    return values


def calling(addresses):
    async def call(step, given):
        nested = any("to" in each for each in step["steps"])
        peer, name = await peer_at(addresses[step["to"]]), "run" if nested else step["how"]
        return unnest(await at.rpc_call(peer, name, step["steps"], addresses, given=nest(given)))

    return call


@service.expose
async def run(steps, addresses, given):
    return nest(await run_steps(steps, unnest(given), here["weights"], calling(addresses)))


@service.expose
def run_plain(steps, addresses, given):
    values = unnest(given)
    for step in steps:
        values.append(local_step(step, values, here["weights"]))
    return nest(values)


service.expose(at.offload(run_plain), name="run_offloaded")


@service.expose
@at.offload
def take_gradients():
    gradients = [weight.grad for weight in here["weights"]]
    for weight in here["weights"]:
        weight.grad = None
    return gradients


# Lifetimes and failures


@service.expose
def forward(x):
    hidden = layer(x, here["weights"][0])
    here["hidden"].append(weakref.ref(hidden.untyped_storage()))
    return hidden * 2


@service.expose
def kept():
    """Graphs by the count, and by the activations that are really alive."""
    here["hidden"] = [each for each in here["hidden"] if each() is not None]
    return at.stats()["kept_graphs"], len(here["hidden"])


@service.expose
async def through(address, name, x):
    return await at.rpc_call(await peer_at(address), name, x * 1) * 1


@service.expose
def dies_in_backward(x):
    y = layer(x, here["weights"][0])
    y.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    return y


@service.expose
def hangs_in_backward(x):
    y = x * 1
    y.register_hook(lambda _: threading.Event().wait())
    return y


def serve(pipe, process):
    async def main():
        async with at.serve(service) as server:
            pipe.send(server.address)
            await server.serve_forever()

    torch.set_num_threads(1)
    here["weights"] = weights_of(process)
    at.run(main())


def hold_a_reply(pipe, address):
    with at.connect_sync(address) as peer:
        reply = peer.with_options(grad=True).call("forward", sample())
        pipe.send(reply.requires_grad)
        threading.Event().wait()
