"""TensorFlow's gRPC parameter server, which listens only on a TCP port.

A step is one run of a graph, in which the gradients wait for the rows. The client sends each
distinct id once. It cuts the tables into groups, whose transfers overlap.
"""

import os
from typing import Any

import numpy as np

from contenders import Contender, LeftOutError, Setting
from embank._bench.workloads import ADAGRAD_EPS, LR, Floats, Ids, Workload
from peers import servers

# Any ports will do in a network of our own.
CLUSTER = {"ps": ["127.0.0.1:7001"], "worker": ["127.0.0.1:7002"]}
SERVER, CLIENT = "/job:ps/task:0/cpu:0", "/job:worker/task:0/cpu:0"


def _start_task(job: str) -> tuple[Any, Any]:
    os.environ.update(NO_GCE_CHECK="true", TF_CPP_MIN_LOG_LEVEL="2", CUDA_VISIBLE_DEVICES="")
    import tensorflow.compat.v1 as tf

    tf.disable_eager_execution()
    return tf, tf.train.Server(CLUSTER, job_name=job, task_index=0)


def serve() -> None:
    _start_task("ps")[1].join()


class _Client(Contender):
    def __init__(self, workload: Workload) -> None:
        tf, self._task = _start_task("worker")
        self._tf, self._workload = tf, workload
        self.version = f"TensorFlow {tf.__version__}"
        shape = workload.tables * workload.rows, workload.dim
        with tf.device(SERVER):
            self._rows = tf.Variable(tf.zeros(shape))
            self._sums = tf.Variable(tf.zeros(shape if workload.kind == "step" else 0))
        with tf.device(CLIENT):
            self._ids = tf.placeholder(tf.int64)
            self._build()
            ids, rows = tf.placeholder(tf.int64, [None]), tf.placeholder(tf.float32, [None, None])
        with tf.device(SERVER):
            assign = tf.raw_ops.ResourceScatterUpdate(
                resource=self._rows.handle, indices=ids, updates=rows
            )
        config = tf.ConfigProto()
        # The graph optimizer would fold the tables' zeros into the graph, and gains nothing else.
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
        self._session = tf.Session(self._task.target, config=config)
        self._session.run(tf.global_variables_initializer())
        for table, first, part in workload.initial_rows():
            start = table * workload.rows + first
            self._session.run(assign, {ids: np.arange(start, start + len(part)), rows: part})

    def _build(self) -> None:
        """Adds the workload's operations to the graph."""
        raise NotImplementedError

    def _gather(self, ids: Any) -> Any:
        with self._tf.device(SERVER):
            return self._rows.sparse_read(ids)

    def _callable(self, rows: list[Any], updates: list[Any]) -> Any:
        """Spares each call the work that `Session.run` does in Python."""
        from tensorflow.core.protobuf.config_pb2 import CallableOptions

        options = CallableOptions(
            feed=[self._ids.name],
            fetch=[one.name for one in rows],
            target=[one.name for one in updates],
        )
        return self._session._make_callable_from_options(options)

    def as_array(self, rows: list[Floats]) -> Floats:
        return np.concatenate(rows)


class TensorFlowStep(_Client):
    settings = tuple({"groups": groups} for groups in (2, 4, 7))

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self._starts = workload.table_starts()
        self._calls = {
            groups: (self._callable(rows, []), self._callable(rows, updates))
            for groups, (rows, updates) in self._graphs.items()
        }

    def _build(self) -> None:
        self._graphs = {one["groups"]: self._step(one["groups"]) for one in self.settings}

    def _step(self, groups: int) -> tuple[list[Any], list[Any]]:
        tf, work = self._tf, self._workload
        parts = np.array_split(work.gradients(), min(groups, work.tables))
        distinct = [
            tf.unique(tf.reshape(ids, [-1])) for ids in tf.split(self._ids, list(map(len, parts)))
        ]
        rows = [tf.gather(self._gather(ids), places) for ids, places in distinct]
        updates = []
        for (ids, places), part in zip(distinct, parts, strict=True):
            grads = tf.Variable(part.reshape(-1, work.dim))
            with tf.control_dependencies(rows):
                sums = tf.unsorted_segment_sum(grads.read_value(), places, tf.size(ids))
            with tf.device(SERVER):
                updates.append(
                    tf.raw_ops.ResourceSparseApplyAdagradV2(
                        var=self._rows.handle,
                        accum=self._sums.handle,
                        lr=LR,
                        epsilon=ADAGRAD_EPS,
                        grad=sums,
                        indices=ids,
                    )
                )
        return rows, updates

    def use(self, setting: Setting) -> None:
        self._pull, self._run = self._calls[setting["groups"]]

    def pull(self, batch: Ids) -> Any:
        return self._pull(batch + self._starts)

    def run(self, batch: Ids) -> Any:
        return self._run(batch + self._starts)


class TensorFlowLookup(_Client):
    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self._pull = self._callable([self._found], [])

    def _build(self) -> None:
        self._found = self._tf.identity(self._gather(self._ids))

    def pull(self, batch: Ids) -> Any:
        return self._pull(batch)


def start(workload: Workload) -> Contender:
    if not servers.enter_own_network():  # TensorFlow runs any graph that it is sent.
        raise LeftOutError("it listens on every interface, and a network namespace was refused")
    servers.start_python(__name__)
    return (TensorFlowStep if workload.kind == "step" else TensorFlowLookup)(workload)
