"""stock_client.py SCHEMA HOST PORT: a pycapnp client that makes the calls that it is sent.

It reads pickled (method, arguments) pairs from standard input, and writes each reply as a pickled
dict. A list of arguments makes that many calls at once, and gives a list. It has a process to
itself, which shows that it needs no code of ours.
"""

import asyncio
import pickle
import sys

import capnp


async def main(schema, host, port):
    stream = await capnp.AsyncIoStream.create_connection(host, int(port))
    client = capnp.TwoPartyClient(stream)
    store = client.bootstrap().cast_as(capnp.load(schema).Store)

    async def call(method, arguments):
        request = getattr(store, f"{method}_request")()
        request.from_dict(arguments)
        return (await asyncio.wait_for(request.send(), 60)).to_dict(verbose=True)

    while sys.stdin.buffer.peek(1):
        method, arguments = pickle.load(sys.stdin.buffer)
        if isinstance(arguments, list):
            reply = await asyncio.gather(*(call(method, each) for each in arguments))
        else:
            reply = await call(method, arguments)
        pickle.dump(reply, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    asyncio.run(capnp.run(main(*sys.argv[1:])))
