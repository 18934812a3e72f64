"""The callback and `midrun.keras.fit`. Run on each backend. The example takes the real kill."""

import os
import random
import signal
import warnings

import grain
import keras
import numpy as np
import pytest
import torch
from keras_models import X, Y, on_jax, small, values
from support import assert_same, contents

import midrun
from midrun.keras import Checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:.*(shuffle=True|ran out of data|os.fork)")


class Killed(BaseException):
    pass


class Killer(keras.callbacks.Callback):
    """Before the nth batch of this process, or before its nth validation."""

    def __init__(self, batch=None, validation=None):
        self.left = (
            iter(range(batch, -1, -1) if batch is not None else ()),
            iter(range(validation, -1, -1) if validation is not None else ()),
        )

    def on_train_batch_begin(self, batch, logs=None):
        if next(self.left[0], 1) == 0:
            raise Killed

    def on_test_begin(self, logs=None):
        if next(self.left[1], 1) == 0:
            raise Killed


class Batches(keras.utils.PyDataset):
    def __init__(self, noisy=True, **options):
        super().__init__(**options)
        self.order, self.rng, self.noisy = np.arange(40), np.random.default_rng(1), noisy

    def __len__(self):
        return 4

    def __getitem__(self, index):
        rows = self.order[index * 10 : index * 10 + 10]
        return X[rows] + np.float32(self.noisy and self.rng.random() + np.random.rand() + random.random()), Y[rows]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.tensor(X[index]) + torch.rand(()), Y[index]


def grained(epochs=1):
    rows = grain.MapDataset.range(40).seed(0).shuffle().repeat(epochs)
    return rows.random_map(lambda n, rng: (X[n] + np.float32(rng.random()), Y[n])).batch(10)


ARRAYS = {"x": X, "y": Y, "batch_size": 12}
DATA = {
    "arrays": lambda: ARRAYS,
    "arrays, passes unlike epochs": lambda: ARRAYS | {"batch_size": 8, "steps_per_epoch": 3},
    "PyDataset": lambda: {"x": Batches(), "validation_data": Batches()},
    "PyDataset, threads": lambda: {"x": Batches(False, workers=2)},
    "PyDataset, processes": lambda: {"x": Batches(workers=2, use_multiprocessing=True), "steps_per_epoch": 3},
    "grain": lambda: {"x": grained()},
    "grain, endless": lambda: {"x": grained(None), "steps_per_epoch": 3},
    "torch": lambda: {"x": torch.utils.data.DataLoader(Rows(), 10, shuffle=True)},
}


def kinds(*names):
    """Keras 3.10 takes no dataset of Grain's."""
    return [pytest.param(name, marks=[pytest.mark.newest] * ("grain" in name)) for name in names]


def run(folder, data, *, own=True, callbacks=list, make=small, epochs=3, kill=None, seed=0, **options):
    """The weights and the history, or None after a kill."""
    keras.utils.set_random_seed(seed)
    torch.manual_seed(seed)
    model, checkpoint = make(), Checkpoint(folder, **options)
    arguments = {"validation_data": (X, Y)} | data() | {"epochs": epochs, "verbose": 0}
    others = [Killer(**kill or {}), *callbacks()]
    try:
        if own:
            history = midrun.keras.fit(model, checkpoint=checkpoint, callbacks=others, **arguments)
        else:
            history = model.fit(callbacks=[checkpoint, *others], **arguments)
    except Killed:
        return None
    return values(model), history.history, history.epoch


def decay():
    return [keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.5)]


def assert_resumes(folder, data, kills, **options):
    expected = run(folder / "unbroken", data, **options)
    for number, kill in enumerate(kills):
        assert run(folder / "broken", data, kill=kill, seed=number, **options) is None
    assert_same(run(folder / "broken", data, seed=9, **options), expected)
    return expected


@pytest.mark.parametrize("kind", kinds(*DATA))
def test_killed_in_mid_epoch_on_a_last_batch_and_between_epochs(tmp_path, kind):
    kills = [{"batch": 2}, {"validation": 0}, {"batch": 3}]
    _, history, epochs = assert_resumes(tmp_path, DATA[kind], kills, unit="step", callbacks=decay)
    assert epochs == [0, 1, 2]
    assert history["learning_rate"] == pytest.approx([5e-4, 2.5e-4, 1.25e-4])


def test_by_epochs(tmp_path):
    assert_resumes(tmp_path, DATA["PyDataset"], [{"batch": 6}])


@(pytest.mark.newest if keras.backend.backend() == "torch" else lambda test: test)
def test_several_steps_in_one_execution(tmp_path):
    options = {"unit": "step", "every": 3, "make": lambda: small(steps_per_execution=3)}
    assert_resumes(tmp_path, lambda: ARRAYS | {"batch_size": 5}, [{"batch": 1}, {"batch": 3}], **options)


@pytest.mark.parametrize("unit", ["epoch", "step"])
def test_the_callback_alone_is_exact_for_arrays_and_changes_nothing(tmp_path, unit):
    def make():
        return small(keras.optimizers.Adam(use_ema=True))

    weights, history, _ = assert_resumes(tmp_path, DATA["arrays"], [{"batch": 6}], own=False, unit=unit, make=make)
    keras.utils.set_random_seed(0)
    plain = make()
    assert_same(plain.fit(**ARRAYS, validation_data=(X, Y), epochs=3, verbose=0).history, history)
    assert_same(values(plain), weights)


@pytest.mark.parametrize("kind", kinds("arrays", "arrays, passes unlike epochs", "PyDataset", "grain"))
def test_fit_gives_the_batches_that_keras_would(tmp_path, kind):
    class Sums(keras.Model):
        def call(self, x):
            return x[:, :4] * self.scale

    def make():
        model = Sums()
        model.scale = keras.Variable(1.0)
        model(X)
        model.compile("sgd", "mse")
        return model

    def data():
        # On torch, and before 3.16, Keras orders arrays by a global RNG.
        shuffle = keras.backend.backend() == "jax" and tuple(map(int, keras.__version__.split(".")[:2])) >= (3, 16)
        return DATA[kind]() | {"shuffle": shuffle, "validation_data": None}

    keras.utils.set_random_seed(0)
    plain = make()
    arguments = {"x": Batches(False)} if kind == "PyDataset" else {}
    history = plain.fit(**data() | arguments, epochs=3, verbose=0).history
    ours = run(tmp_path, lambda: data() | ({"x": Batches(False)} if arguments else {}), make=make)
    assert_same(ours[1], history)


def generator():
    while True:
        yield X, Y


@pytest.mark.parametrize(
    ("own", "data", "advice"),
    [
        (False, DATA["PyDataset"], "Call midrun.keras.fit"),
        (False, DATA["arrays, passes unlike epochs"], "Call midrun.keras.fit"),
        (True, lambda: {"x": generator(), "steps_per_epoch": 4}, "have no position"),
        (True, lambda: ARRAYS | {"validation_data": generator(), "validation_steps": 1}, "have no position"),
    ],
)
def test_data_that_cannot_be_resumed_exactly_is_refused(tmp_path, own, data, advice):
    with pytest.raises(midrun.UnsupportedState, match=f"would not be exact.*{advice}.*exact=False"):
        run(tmp_path, data, own=own, unit="step")
    run(tmp_path, data, own=own, unit="step", kill={"batch": 6}, exact=False)
    with pytest.warns(UserWarning, match="is not exact"):  # a run that has begun goes on
        assert run(tmp_path, data, own=own, unit="step")[2] == [0, 1, 2]


def test_files_in_another_order_are_refused(tmp_path):
    def listing(order):
        dataset = Batches()
        dataset.files = [f"{name}.png" for name in order]
        return lambda: {"x": dataset}

    run(tmp_path, listing("abc"), epochs=1)
    with pytest.raises(midrun.StateMismatch, match="another order"):
        run(tmp_path, listing("bac"))


def test_threads_that_draw_are_not_used(tmp_path):
    with pytest.warns(UserWarning, match="one at a time"):
        assert_resumes(tmp_path, lambda: {"x": Batches(workers=2)}, [{"batch": 2}], unit="step", epochs=1)


class Scripted(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs):
        logs["score_loss"] = [5.0, 1.0, 2.0, 3.0, 4.0, 0.0, 0.0][epoch]


class Counts(keras.callbacks.Callback):
    __slots__ = ("epochs",)

    def on_train_begin(self, logs):
        self.epochs = 0

    def on_epoch_end(self, epoch, logs):
        self.epochs += 1
        logs["counted"] = self.epochs

    def state_dict(self):
        return {"epochs": self.epochs}

    def load_state_dict(self, state):
        self.epochs = state["epochs"]


def test_the_other_callbacks_go_on(tmp_path):
    def callbacks():
        stop = keras.callbacks.EarlyStopping("score_loss", 0.1, patience=3, mode="min", restore_best_weights=True)
        return [Scripted(), Counts(), stop, keras.callbacks.ReduceLROnPlateau("score_loss", patience=3, mode="min")]

    options = {"own": False, "callbacks": callbacks, "epochs": 7, "marker": tmp_path / "marks/done"}
    # After two bad epochs, one more.
    expected = assert_resumes(tmp_path, DATA["arrays"], [{"batch": 16}], **options)
    assert expected[1]["counted"] == [1, 2, 3, 4, 5]
    before = contents(tmp_path / "broken")
    assert_same(run(tmp_path / "broken", DATA["arrays"], kill={"batch": 0}, **options), expected)
    assert contents(tmp_path / "broken") == before
    assert (tmp_path / "marks/done").read_text() == "COMPLETED"


def test_steps_metrics_retention_and_a_later_fit(tmp_path):
    model = small()
    checkpoint = Checkpoint(tmp_path, every=2, keep=2)
    history = model.fit(X, Y, epochs=5, verbose=0, callbacks=checkpoint).history
    assert midrun.Checkpointer(tmp_path).steps() == [4, 5]
    assert midrun.open(tmp_path).metrics == {name: numbers[-1] for name, numbers in history.items()}
    assert model.fit(X, Y, epochs=6, verbose=0, callbacks=[checkpoint]).epoch == [*range(6)]
    assert int(model.optimizer.iterations) == 12
    assert model.fit(X, Y, epochs=1, verbose=0).epoch == [0]


def test_an_epoch_that_was_stopped_is_not_saved_as_finished(tmp_path):
    class Stops(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            self.model.stop_training = int(self.model.optimizer.iterations) == 6

    expected = run(tmp_path / "unbroken", DATA["arrays"])
    run(tmp_path / "run", DATA["arrays"], callbacks=lambda: [Stops()], marker=tmp_path / "done")
    assert midrun.Checkpointer(tmp_path / "run").steps() == [1]
    assert not (tmp_path / "done").exists()
    assert_same(run(tmp_path / "run", DATA["arrays"]), expected)


def test_preemption(tmp_path):
    def signals():
        return [
            keras.callbacks.LambdaCallback(
                on_train_batch_end=lambda batch, logs: batch == 1 and os.kill(os.getpid(), signal.SIGTERM)
            )
        ]

    options = {"unit": "step", "every": 100, "preemption": True}
    with pytest.raises(midrun.Preempted):
        run(tmp_path / "run", DATA["arrays"], callbacks=signals, **options)
    assert midrun.Checkpointer(tmp_path / "run").steps() == [2]
    assert_same(run(tmp_path / "run", DATA["arrays"], **options), run(tmp_path / "unbroken", DATA["arrays"], **options))


def test_other_data_is_refused(tmp_path):
    run(tmp_path, DATA["arrays"], epochs=1)
    with pytest.raises(midrun.StateMismatch, match="batch_size +saved 12, now 10"):
        run(tmp_path, lambda: ARRAYS | {"batch_size": 10})
    with pytest.raises(midrun.StateMismatch, match="unit +saved 'epoch', now 'step'"):
        run(tmp_path, DATA["arrays"], unit="step")


@pytest.mark.parametrize(
    ("options", "error"), [({"unit": "batch"}, ValueError), ({"keep": 0}, ValueError), ({"kept": 1}, TypeError)]
)
def test_bad_arguments_fail_before_any_training(tmp_path, options, error):
    with pytest.raises(error, match=next(iter(options))):
        Checkpoint(tmp_path, **options)


@on_jax
def test_no_state_sync_on_steps_that_do_not_save(tmp_path, monkeypatch):
    model, syncs = small(), []
    name = "state_sync" if hasattr(model, "state_sync") else "jax_state_sync"
    sync = getattr(type(model), name)

    def counting(self):
        if getattr(self, "_jax_state", None) and not self._jax_state_synced:
            syncs.append(int(self._jax_state["optimizer_variables"][0]))
        sync(self)

    monkeypatch.setattr(type(model), name, counting)
    midrun.keras.fit(model, X, Y, 4, verbose=0, checkpoint=Checkpoint(tmp_path, every=4, unit="step"))
    assert syncs == [4, 8, 10]


@on_jax
def test_under_data_parallel(tmp_path):
    with keras.distribution.DataParallel().scope(), warnings.catch_warnings(action="error", category=RuntimeWarning):
        assert_resumes(tmp_path, lambda: ARRAYS | {"batch_size": 8}, [{"batch": 7}], unit="step")


class Averages(keras.callbacks.Callback):
    def __init__(self):
        self.teacher, self.total, self.seen = small(None), [keras.Variable(0.0)], keras.metrics.Sum()

    def on_epoch_end(self, epoch, logs):
        pairs = zip(self.teacher.get_weights(), self.model.get_weights(), strict=True)
        self.teacher.set_weights([(old + new) / 2 for old, new in pairs])
        self.total[0].assign_add(float(self.teacher.get_weights()[0].sum()))
        logs["total"] = float(self.total[0].numpy()) + float(self.seen(1.0))
        self.model.stop_training = epoch == 2


def test_what_a_callback_holds_and_a_stop_of_its_own(tmp_path):
    options = {"callbacks": lambda: [Averages()], "epochs": 9}
    expected = assert_resumes(tmp_path, DATA["arrays"], [{"batch": 9}], **options)
    assert_same(run(tmp_path / "broken", DATA["arrays"], **options), expected)
    assert expected[2] == [0, 1, 2]
    assert_same(values(midrun.keras.load_model(tmp_path / "broken", optimizer=True)), expected[0])


def test_a_counter_in_an_eager_model(tmp_path):
    class WarmsUp(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.calls = 0

        def call(self, x, training=False):
            self.calls += bool(training)
            return x * (self.calls / 10)

    def make():
        model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(4), WarmsUp()])
        model.compile("sgd", "mse", run_eagerly=True)
        return model

    assert_resumes(tmp_path, DATA["arrays"], [{"batch": 2}], make=make, unit="step", epochs=1)


def test_stored_names_and_metrics_in_another_order(tmp_path):
    def with_metrics(*metrics):
        def make():
            model = small(None)
            model.compile("sgd", "mse", metrics=list(metrics))
            return model

        return {"make": make, "unit": "step", "epochs": 1}

    expected = run(tmp_path / "unbroken", DATA["arrays"], **with_metrics("mae", "mse"))
    run(tmp_path / "run", DATA["arrays"], kill={"batch": 2}, **with_metrics("mae", "mse"))
    assert {
        name for name in midrun.open(tmp_path / "run") if not name.startswith(("model/", "@", "callbacks/killer"))
    } == {
        *("unit", "layers", "held", "callbacks/history", "data/read_by"),
        *(f"progress/{name}" for name in ("epoch", "batch", "logs", "stopped")),
        *(f"metrics/{metric}%2F{part}" for metric in ("loss", "mae", "mse") for part in ("total", "count")),
        *(f"data/source/{name}" for name in ("samples", "batch_size", "shuffle", "shards")),
        *(f"data/source/place/{name}" for name in ("epoch", "begun", "taken")),
    }
    assert run(tmp_path / "run", DATA["arrays"], **with_metrics("mse", "mae"))[1] == expected[1]


@pytest.mark.parametrize("in_place", [False, True])
def test_a_shuffled_dataframe_warns(tmp_path, in_place):
    import pandas

    class Frames(Batches):
        def on_epoch_end(self):
            if in_place:
                self.frame[0] = np.random.permutation(self.frame[0])
            else:
                self.frame = self.frame.sample(frac=1)

    dataset = Frames()
    dataset.frame = pandas.DataFrame(X)
    with pytest.warns(UserWarning, match="new or edited frame, of a type that cannot be saved"):
        run(tmp_path, lambda: {"x": dataset}, epochs=1)


def test_a_longer_run_takes_the_marker_back(tmp_path):
    run(tmp_path / "run", DATA["arrays"], epochs=1, marker=tmp_path / "done")
    run(tmp_path / "run", DATA["arrays"], kill={"batch": 1}, marker=tmp_path / "done")
    assert not (tmp_path / "done").exists()


def test_outside_fit_the_callback_says_what_to_use(tmp_path):
    with pytest.raises(RuntimeError, match="is for model.fit.*Checkpointer"):
        keras.callbacks.CallbackList([Checkpoint(tmp_path)], model=small()).on_train_begin()


def test_model_fit_refuses_a_validation_generator_before_any_training(tmp_path):
    with pytest.raises(midrun.UnsupportedState, match="have no position"):
        run(tmp_path, lambda: ARRAYS | {"validation_data": generator(), "validation_steps": 1}, own=False, unit="step")
    assert midrun.Checkpointer(tmp_path).steps() == []
