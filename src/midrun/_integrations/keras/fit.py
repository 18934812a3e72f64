"""`midrun.keras.fit`: `model.fit`, with the position of the data in each checkpoint."""

import inspect
from typing import Any

import keras

from midrun._data.attributes import Attributes
from midrun._integrations.keras.callback import Checkpoint, Data
from midrun._integrations.keras.parts import is_model
from midrun._introspect.listing import file_order
from midrun._io.storage import PathLike


def fit(model: Any, /, *args: Any, checkpoint: Checkpoint | PathLike, **kwargs: Any) -> Any:
    """`model.fit(*args, **kwargs)`, with the data's position in each checkpoint too. Returns its history.

    `checkpoint` is the callback, or a directory for one with the defaults.
    """
    callback = checkpoint if isinstance(checkpoint, Checkpoint) else Checkpoint(checkpoint)
    call = inspect.signature(model.fit).bind(*args, **kwargs)
    # A subclass's `fit` may take Keras's arguments as **kwargs.
    rest = next((name for name, each in call.signature.parameters.items() if each.kind is each.VAR_KEYWORD), None)
    given = (
        call.arguments
        if "callbacks" in call.signature.parameters or rest is None
        else call.arguments.setdefault(rest, {})
    )
    others = given.get("callbacks") or []
    others = others.callbacks if isinstance(others, keras.callbacks.CallbackList) else keras.tree.flatten(others)
    given["callbacks"] = [*(other for other in others if other is not callback), callback]
    if hasattr(type(given.get("x")), "_midrun_node"):
        given["x"] = given["x"]._loader  # from `resumable`, which Keras does not know
    validation = given.get("validation_data")
    lasting = getattr(validation, "persistent_workers", False)
    training = args[0] if args else kwargs.get("x")
    callback._data = Data(_watch(training), _watch(validation), lasting, getattr(training, "_midrun_file_order", None))
    try:
        return model.fit(*call.args, **call.kwargs)
    finally:
        callback._data = None
        callback._close()


def _watch(data: Any) -> Attributes | None:
    if not isinstance(data, keras.utils.PyDataset):
        return None
    # Kept with the dataset, so that what an earlier `fit` has changed still counts as changed.
    if "_midrun_attributes" not in vars(data):
        data._midrun_file_order = file_order(data, None)
        data._midrun_attributes = Attributes(data, is_model).cover_rest()
    return data._midrun_attributes  # type: ignore[no-any-return]
