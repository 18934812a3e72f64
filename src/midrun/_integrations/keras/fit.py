"""`midrun.keras.fit`: `model.fit`, with the position of the data in each checkpoint."""

import inspect
from typing import Any

import keras

from midrun._data.attributes import Attributes
from midrun._integrations.keras.callback import Checkpoint, DataInfo
from midrun._integrations.keras.fit_state import is_model
from midrun._introspect.listing import file_order
from midrun._io.storage import PathLike


def fit(model: Any, /, *args: Any, checkpoint: Checkpoint | PathLike, **kwargs: Any) -> Any:
    """Run `model.fit`, with the data's position in each checkpoint too.

    A resume is then exact for arrays, a `PyDataset`, a Grain dataset or loader, and a torch `DataLoader`. midrun reads
    the data itself, so no batch is fetched ahead to the device, and the random numbers may differ from those of
    `model.fit`. A run must keep to one of the two calls.

    Args:
        model: A compiled Keras model.
        *args: Passed to `model.fit`.
        checkpoint: A `midrun.keras.Checkpoint`, or a directory for one with the default settings.
        **kwargs: Passed to `model.fit`.

    Returns:
        What `model.fit` returns: a `History`, which includes the epochs before a resume.

    Raises:
        UnsupportedState: The data is a generator or `tf.data`, which have no position, and `exact` is True.
        StateMismatch: The saved run has other layers, data or settings.

    Example:
        >>> import keras, midrun.keras, numpy as np
        >>> def build():
        ...     model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        ...     model.compile("sgd", "mse")
        ...     return model
        >>> x, y = np.ones((8, 2)), np.ones((8, 1))
        >>> checkpoint = midrun.keras.Checkpoint("fit-run", every=3, unit="step")
        >>> _ = midrun.keras.fit(build(), x, y, batch_size=2, epochs=2, verbose=0, checkpoint=checkpoint)
        >>> midrun.Checkpointer("fit-run").steps()
        [3, 6, 8]
    """
    callback = checkpoint if isinstance(checkpoint, Checkpoint) else Checkpoint(checkpoint)
    call = inspect.signature(model.fit).bind(*args, **kwargs)
    # A subclass's `fit` may take Keras's arguments as **kwargs.
    var_keyword = next(
        (name for name, each in call.signature.parameters.items() if each.kind is each.VAR_KEYWORD), None
    )
    arguments = (
        call.arguments
        if "callbacks" in call.signature.parameters or var_keyword is None
        else call.arguments.setdefault(var_keyword, {})
    )
    others = arguments.get("callbacks") or []
    others = others.callbacks if isinstance(others, keras.callbacks.CallbackList) else keras.tree.flatten(others)
    arguments["callbacks"] = [*(other for other in others if other is not callback), callback]
    if hasattr(type(arguments.get("x")), "_midrun_node"):
        arguments["x"] = arguments["x"]._loader  # unwrap a `midrun.resumable` loader, which Keras would not accept
    validation = arguments.get("validation_data")
    persistent = getattr(validation, "persistent_workers", False)
    training = args[0] if args else kwargs.get("x")
    callback._data_info = DataInfo(
        _track_attributes(training),
        _track_attributes(validation),
        persistent,
        getattr(training, "_midrun_file_order", None),
    )
    try:
        return model.fit(*call.args, **call.kwargs)
    finally:
        callback._data_info = None
        callback._close()


def _track_attributes(data: Any) -> Attributes | None:
    """Start tracking a `PyDataset`'s attributes. None for other data."""
    if not isinstance(data, keras.utils.PyDataset):
        return None
    # Stored on the dataset, so that what an earlier `fit` has changed still counts as changed.
    if "_midrun_attributes" not in vars(data):
        data._midrun_file_order = file_order(data, None)
        data._midrun_attributes = Attributes(data, is_model).cover_rest()
    return data._midrun_attributes  # type: ignore[no-any-return]
