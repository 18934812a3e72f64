"""The key-value stores of torch.distributed and jax.distributed. Both are private to their framework."""

from typing import Any, Protocol

from midrun._distributed import compat


class Store(Protocol):
    """Any thread may call; no call waits for a key. Each raises `RuntimeError` when the store is gone."""

    def set(self, key: str, value: bytes) -> None: ...
    def get(self, key: str) -> bytes | None: ...
    def delete(self, key: str) -> None: ...

    def claim(self, key: str, value: bytes) -> bytes:
        """Set the key unless it is set, atomically, and return what it holds."""


class TorchStore:
    def __init__(self) -> None:
        # Holding the original keeps its server up for a save that outlasts `destroy_process_group`.
        self._original = compat.torch_store()
        # A connection serves one call at a time, and the training's may be busy waiting.
        self._store: Any = compat.clone(self._original)

    def set(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> bytes | None:
        return bytes(self._store.get(key)) if self._store.check([key]) else None

    def delete(self, key: str) -> None:
        self._store.delete_key(key)

    def claim(self, key: str, value: bytes) -> bytes:
        return bytes(self._store.compare_set(key, b"", value))


class JaxStore:
    def __init__(self) -> None:
        self._client: Any = compat.jax_job().client

    def set(self, key: str, value: bytes) -> None:
        self._client.key_value_set_bytes(key, value, allow_overwrite=True)

    def get(self, key: str) -> bytes | None:
        try:
            return bytes(self._client.key_value_try_get_bytes(key))
        except RuntimeError as error:
            if str(error).startswith("NOT_FOUND"):
                return None
            raise

    def delete(self, key: str) -> None:
        self._client.key_value_delete(key)

    def claim(self, key: str, value: bytes) -> bytes:
        try:
            self._client.key_value_set_bytes(key, value)
        except RuntimeError as error:
            if not str(error).startswith("ALREADY_EXISTS"):
                raise
            return bytes(self._client.key_value_try_get_bytes(key))
        return value
