"""Seeded programs of Keras idioms end with the same weights on a converted model as on its twin."""

import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks, optimizers

import embank
import embank.keras
from keras_twins import NESTINGS, ROWS, assert_same_weights, nested_in, train, twins

# These move rows that a batch does not name, or treat a repeated id's gradients one by one, in
# Keras. So their batches name every row once.
WITH_STATE = [
    lambda rate, **options: optimizers.SGD(rate, momentum=0.5, **options),
    lambda rate, **options: optimizers.Adagrad(rate, **options),
    lambda rate, **options: optimizers.Adam(rate, epsilon=1e-3, **options),
    lambda rate, **options: optimizers.AdamW(rate, epsilon=1e-3, weight_decay=0.1, **options),
]
CLIPS = [{}, {"clipnorm": 0.05}, {"global_clipnorm": 0.1}, {"clipvalue": 0.01}]
EDITS = [
    list,
    lambda gradients: tf.clip_by_global_norm(gradients, 0.1)[0],
    lambda gradients: [tf.clip_by_norm(each, 0.05) for each in gradients],
]


class Program:
    """Two of one seed make the same draws."""

    def __init__(self, seed, folder, is_quick):
        self.draw, self.folder, self.is_quick = random.Random(seed), folder, is_quick
        self.has_state = self.draw.random() < 0.4
        # In a graph, Keras's TimeDistributed needs a varying axis to be as long as the batch.
        nestings = [name for name in NESTINGS if name != "time_distributed"]
        once = [name for name in nestings if name not in ("twice", "tied")]  # For each id.
        self.nesting = self.draw.choice(once if self.has_state else nestings)
        self.mask_zero = self.nesting in ("direct", "nested") and self.draw.random() < 0.5
        self.loads = []

    def build(self):
        return nested_in(self.nesting, mask_zero=self.mask_zero)

    def start(self, model):
        self.model = model
        self.compile()
        self.fit()

    def data(self):
        numbers = np.random.default_rng(self.draw.getrandbits(32))
        if self.has_state:
            ids = np.concatenate([numbers.permutation(ROWS) for _ in range(2)]).reshape(8, 3)
        else:
            ids = numbers.integers(ROWS, size=(8, self.draw.randint(1, 4)))
            ids[:, 0] = np.maximum(ids[:, 0], 1)  # A mean over nothing but masked ids is a NaN.
        return ids, numbers.normal(size=(8, 1)).astype("float32")

    def compile(self):
        draw = self.draw
        self.is_scheduled = draw.random() < 0.3
        rate = optimizers.schedules.CosineDecay(0.1, 20) if self.is_scheduled else 0.1
        self.accumulation = draw.choice([None, None, 2])
        rule = draw.choice(WITH_STATE) if self.has_state else optimizers.SGD
        optimizer = rule(rate, gradient_accumulation_steps=self.accumulation, **draw.choice(CLIPS))
        if draw.random() < 0.2:
            optimizer = optimizers.LossScaleOptimizer(optimizer, initial_scale=8.0)
        is_eager = self.is_quick or draw.random() < 0.3
        self.model.compile(optimizer, "mse", run_eagerly=is_eager, jit_compile=False)
        optimizer.build(self.model.trainable_variables)
        self.loads = [load for load in self.loads if not load.has_optimizer]

    def fit(self, *given, epochs=1):
        given = [*given, embank.keras.Checkpoints()]
        self.model.fit(*self.data(), 4, epochs, shuffle=False, verbose=0, callbacks=given)

    def stop_early(self):
        stop = callbacks.EarlyStopping("loss", mode="max", patience=1, restore_best_weights=True)
        self.fit(stop, epochs=2)

    def halve_rate(self):
        if not self.is_scheduled:
            self.fit(callbacks.LearningRateScheduler(lambda _, rate: rate / 2))

    def loop(self):
        ids, targets = self.data()
        edit = self.draw.choice(EDITS)
        for part in slice(4), slice(4, 8):
            train(self.model, self.model.optimizer, ids[part], targets[part], edit)

    def evaluate(self):
        self.model.test_on_batch(*self.data())

    def freeze_or_thaw(self):
        (layer,) = (each for each in self.model._flatten_layers() if hasattr(each, "input_dim"))
        layer.trainable = not layer.trainable
        self.compile()

    def remember(self):
        weights = self.model.get_weights()
        self.keep(lambda: self.model.set_weights(weights), False)

    def save(self):
        path = self.folder / f"{id(self)}-{self.draw.randrange(2)}.weights.h5"
        self.model.save_weights(path)
        self.keep(lambda: self.model.load_weights(path), True)

    def keep(self, load, has_optimizer):
        load.has_optimizer = has_optimizer
        self.loads.append(load)

    def go_back(self):
        if self.loads:
            self.draw.choice(self.loads)()

    def step(self):
        idioms = "compile fit fit stop_early halve_rate loop loop evaluate freeze_or_thaw remember"
        name = self.draw.choice([*idioms.split(), "save", "save", "go_back", "go_back", "go_back"])
        getattr(self, name)()
        return name


@pytest.mark.filterwarnings("ignore:Layer .* does not support masking")
@pytest.mark.parametrize(
    "seed",
    [pytest.param(seed, marks=[pytest.mark.long] if seed != 1 else []) for seed in range(40)],
)
def test_a_drawn_program_ends_as_in_plain_keras(tmp_path, seed):
    keras.utils.set_random_seed(seed)
    programs = [Program(seed, tmp_path, is_quick=seed == 1) for _ in range(2)]
    with embank.open(tmp_path / "store" if seed % 2 else None) as store:
        models = twins(programs[0].build, store)
        for program, model in zip(programs, models, strict=True):
            program.start(model)
        for _ in range(10):
            print(programs[0].nesting, *(program.step() for program in programs))
            assert_same_weights(*models, tolerance=1e-4)
