"""Calls to a cluster take a thread only while they are overdue."""

import os

import numpy as np
import pytest

from checks import exact_table, ones
from raw_client import part
from support import run_python

CLIENT = """
import os, resource, sys, numpy as np, embank
def wakeups_of_other_threads():
    whole, own = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_THREAD))
    return whole.ru_nvcsw - own.ru_nvcsw
descriptors = len(os.listdir("/proc/self/fd"))
table, ids = embank.connect(sys.argv[1], transport=sys.argv[2]).table("t"), np.arange(64)
table.pull(ids)  # It opens the connections.
before = wakeups_of_other_threads()
for _ in range(200):
    table.pull(ids)
    table.push(ids, np.ones((64, 2)))
print(len(os.listdir("/proc/self/fd")) - descriptors, wakeups_of_other_threads() - before)
"""


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_client_asks_all_nodes_from_its_own_thread(new_cluster, connect, transport):
    cluster = new_cluster()
    table = exact_table(connect(cluster))
    descriptors, wakeups = map(int, run_python(CLIENT, cluster.address, transport).split())
    assert descriptors == 4  # One for each node, and one for the address that it was given.
    assert wakeups < 200  # A thread for each further node would wake 800 times.
    assert (table.pull(np.arange(64)) == -200).all()


def test_routed_calls_that_wait_hold_up_no_others(new_cluster, connect, raw):
    cluster = new_cluster()
    table = exact_table(connect(cluster))
    table.push(np.arange(64), ones(64, 2))
    client, waiting = raw(cluster["a"]), 8 * len(os.sched_getaffinity(0)) + 8
    with cluster["c"].frozen():
        for _ in range(waiting):
            client.send("pull", tables=[part(cluster["c"].ids(1))])
        reply = client.call("pull", tables=[part(cluster["b"].ids(3))])
        assert len(reply["tables"][0]["rows"]) == 3 * 2 * 4
    assert [client.receive()["status"]["error"] for _ in range(waiting)] == ["none"] * waiting
