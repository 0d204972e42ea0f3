"""What the tests ask of TensorFlow. It runs in a process of its own, apart from torch."""

import contextlib
import os

import keras
import numpy as np
import tensorflow as tf

from checks import noise
from formats import exported

IDS = np.array([1, 4, 4, 7])
OPTIMIZERS = {
    "adam": lambda: keras.optimizers.Adam(0.05),
    "amsgrad": lambda: keras.optimizers.Adam(0.05, amsgrad=True),
    "adagrad": lambda: keras.optimizers.Adagrad(0.05),
    "momentum": lambda: keras.optimizers.SGD(0.05, momentum=0.9),
    "ftrl": lambda: keras.optimizers.Ftrl(0.05),
    "adamw": lambda: keras.optimizers.AdamW(0.05),
    "averaged": lambda: keras.optimizers.Adam(0.05, use_ema=True),
    "accumulating": lambda: keras.optimizers.Adam(0.05, gradient_accumulation_steps=3),
    "scaled": lambda: keras.optimizers.LossScaleOptimizer(OPTIMIZERS["adam"](), initial_scale=1.0),
    "rmsprop": lambda: keras.optimizers.RMSprop(0.05),
}


def export(checkpoint, prefix, cwd=".", **options):
    with contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        os.chdir(cwd)
        return exported("tensorflow", checkpoint, prefix, **options)


def read(prefix):
    reader = tf.train.load_checkpoint(str(prefix))
    dtypes = reader.get_variable_to_dtype_map()
    arrays = {
        key: np.asarray(reader.get_tensor(key), object if dtypes[key] == tf.string else None)
        for key in dtypes
    }
    return {k: v.view(np.uint16) if dtypes[k] == tf.bfloat16 else v for k, v in arrays.items()}


def save(prefix, *pieces):
    """Each piece is a key, a slice or "", and an array or (array, dtype)."""
    keys, slices, values = zip(*pieces, strict=True)
    tensors = [tf.cast(*each) if isinstance(each, tuple) else tf.constant(each) for each in values]
    tf.raw_ops.SaveV2(
        prefix=str(prefix), tensor_names=keys, shape_and_slices=slices, tensors=tensors
    )


def gradient(step):
    return noise(step, len(IDS), 3)


class Unnamed:
    """Two variables that differ neither in name nor in shape, and their optimizer."""

    def __init__(self, kind):
        self.users, self.items = (tf.Variable(noise(seed, 9, 3)) for seed in (100, 101))
        self.optimizer = OPTIMIZERS[kind]()
        # A model builds it so, which shows in the names of the inner optimizer's slots.
        with (
            keras.name_scope(self.optimizer.name) if kind == "scaled" else contextlib.nullcontext()
        ):
            self.optimizer.build([self.users, self.items])
        self.checkpoint = tf.train.Checkpoint(**vars(self))

    def step(self, step):
        dense = tf.scatter_nd(IDS[:, None], gradient(step), [9, 3])
        self.optimizer.apply_gradients([(dense, self.users), (-2 * dense, self.items)])
        return self.users.numpy()


def train_unnamed(kind, prefix):
    """Saves after 3 steps. Gives the rows of "users" after the 4th and the 5th."""
    model = Unnamed(kind)
    for step in range(3):
        model.step(step)
    model.checkpoint.write(str(prefix))
    return model.step(3), model.step(4)


def resume_unnamed(kind, prefix, step):
    model = Unnamed(kind)
    model.checkpoint.read(str(prefix)).assert_consumed()
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    return int(optimizer.iterations), model.step(step)


def save_keras_2_sgd(prefix, momentum):
    """As after a step. `momentum` fills the slot that SGD has from 2.11 on, and is None before."""
    optimizer, table = tf.Module(), tf.Variable(tf.zeros((8, 4)), name="embeddings")
    steps, lr = tf.Variable(1, dtype=tf.int64), tf.Variable(0.25)
    if momentum is None:
        optimizer.iter, optimizer.learning_rate, optimizer.momentum = steps, lr, tf.Variable(0.0)
    else:
        slot = tf.Variable(tf.fill((8, 4), momentum), name="SGD/m/embeddings")
        optimizer._iterations, optimizer._learning_rate = steps, lr
        optimizer._variables = [steps, slot]
    tf.train.Checkpoint(embeddings=table, optimizer=optimizer).write(str(prefix))


def train_keras(folder):
    """Saves in three ways. Gives the table, and its first moment."""
    layers = [keras.layers.Embedding(9, 3, name="users"), keras.layers.Dense(20, use_bias=False)]
    model = keras.Sequential([keras.Input((), dtype="int32"), *layers], name="net")
    model.compile(keras.optimizers.Adam(), "mse", run_eagerly=True)
    model.train_on_batch(IDS, np.ones((4, 20)))
    tf.train.CheckpointManager(tf.train.Checkpoint(model=model), folder / "managed", 1).save()
    model.export(folder / "served", verbose=False)
    return layers[0].embeddings.numpy(), model.optimizer.variables[2].numpy()


def serve(folder, ids):
    model = tf.saved_model.load(str(folder))
    return model.serve(np.array(ids, np.int32)).numpy()


def train_with_a_saver(prefix, restore=False):
    """TF 1, with a partitioned table: 3 steps and a save, or a restore. Gives the next step."""
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        table = v1.get_variable("users", [9, 3], partitioner=v1.fixed_size_partitioner(2))
        weights = v1.get_variable("out", [3, 3])
        grads = v1.placeholder(tf.float32)
        rows = tf.convert_to_tensor(table)
        loss = tf.reduce_sum(tf.gather(rows, IDS) * grads) + tf.reduce_sum(weights)
        step = v1.train.AdamOptimizer(0.05).minimize(loss)
        saver = v1.train.Saver()
        if restore:
            saver.restore(session, str(prefix))
        else:
            session.run(v1.global_variables_initializer())
            for number in range(3):
                session.run(step, {grads: gradient(number)})
            saver.save(session, str(prefix), write_meta_graph=False)
        steps = []
        for number in range(4 if restore else 3, 5):
            session.run(step, {grads: gradient(number)})
            steps.append(session.run(rows))
        return steps


def adam_step(prefix, table, ids, grads):
    """The next step of the Adam of Keras 2, by its own op, from a checkpoint of it."""
    arrays = {key.removesuffix("/.ATTRIBUTES/VARIABLE_VALUE"): v for key, v in read(prefix).items()}
    keys = [table, *(f"{table}/.OPTIMIZER_SLOT/optimizer/{slot}" for slot in "mv")]
    rows, m, v = (tf.Variable(arrays[key][ids]) for key in keys)
    beta1, beta2, lr, done = (
        arrays[f"optimizer/{n}"] for n in ("beta_1", "beta_2", "learning_rate", "iter")
    )
    tf.raw_ops.ResourceApplyAdam(
        **{"var": rows.handle, "m": m.handle, "v": v.handle, "grad": grads, "epsilon": 1e-7},
        **{"beta1": beta1, "beta2": beta2, "lr": lr},
        **{"beta1_power": beta1 ** int(done + 1), "beta2_power": beta2 ** int(done + 1)},
    )
    return rows.numpy()
