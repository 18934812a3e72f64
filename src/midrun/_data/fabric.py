"""A loader that Lightning Fabric has set up. That wraps a plain one, and moves its batches to the device."""

import sys
from typing import Any

from midrun._data.iterator import LoaderIterator
from midrun._data.loader import ResumableLoader
from midrun._introspect.kinds import is_a, package_of
from midrun._introspect.private import private


def is_fabrics(loader: Any) -> bool:
    return any(
        is_a(loader, f"{name}.wrappers", "_FabricDataLoader") for name in ("lightning.fabric", "lightning_fabric")
    )


class FabricLoader(ResumableLoader[Any]):
    def __init__(self, loader: Any) -> None:
        super().__init__(private(package_of(type(loader)), loader, "_dataloader"))
        self._move, self.device = sys.modules[type(loader).__module__].move_data_to_device, loader.device

    def _next(self, iterator: LoaderIterator[Any]) -> Any:
        batch = super()._next(iterator)
        return batch if self.device is None else self._move(batch, self.device)
