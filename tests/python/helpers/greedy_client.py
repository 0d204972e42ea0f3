"""greedy_client.py SCHEMA HOST PORT COUNT IDS: sends COUNT pulls of table "t" at once, by pycapnp.

Then it waits for the replies, and prints how many bytes of rows they had.
"""

import asyncio
import struct
import sys

import capnp


async def row_bytes(promise):
    reply = await promise
    assert reply.status.error == "none", reply.status
    return len(reply.tables[0].rows)


async def main(schema, host, port, count, ids):
    stream = await capnp.AsyncIoStream.create_connection(host, int(port))
    client = capnp.TwoPartyClient(stream, traversal_limit_in_words=1 << 40)
    store = client.bootstrap().cast_as(capnp.load(schema).Store)
    tables = [{"table": "t", "ids": struct.pack(f"<{ids}q", *range(int(ids)))}]
    sizes = await asyncio.gather(*(row_bytes(store.pull(tables=tables)) for _ in range(int(count))))
    print(sum(sizes))


if __name__ == "__main__":
    asyncio.run(capnp.run(main(*sys.argv[1:])))
