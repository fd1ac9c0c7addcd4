"""The callee's side of the sweep: each interface keeps a view of its argument, and echoes it."""

import ssl

import trustme

import aiotensor as at
from tests.sweep.values import Box, Case, Keeper

SECRET = "a secret for tests"
TRUST = {"allow": [Box], "trusted": True}

service, keeper, servers = at.Service(), Keeper(), []


@service.expose
def call(value, case=None, expected=None):
    if case is not None:
        keeper.keep(Case(*case), value, expected)
    return value


@service.expose
async def stream(*args):
    yield call(*args)


@service.expose
class Object:
    def call(self, *args):
        return call(*args)


@service.expose
@at.batched(max_size=2)
def rows(items):
    return items


@service.expose
def finish():
    return keeper.finish()


@service.expose
def sent():
    figures = at.stats()
    return {path: figures[f"{path}_bytes"] for path in ("socket", "shared_memory", "device_ipc")}


async def start_servers():
    """Returns the address of each, and the authority that vouches for the one with TLS."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    tcp = "tcp://127.0.0.1:0"
    addresses = {}
    for name, address, tls in ("unix", None, None), ("tcp", tcp, None), ("tls", tcp, context):
        servers.append(await at.serve(service, address, secret=SECRET, ssl=tls, **TRUST))
        addresses[name] = str(servers[-1].address)
    return addresses, authority.cert_pem.bytes().decode()


async def stop_servers():
    while servers:
        await servers.pop().aclose()
