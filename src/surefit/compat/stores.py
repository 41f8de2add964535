"""The key-value stores of jax.distributed and torch.distributed, behind one interface. Importing it loads neither."""

from typing import Any, Protocol


class KeyValueStore(Protocol):
    """Small values that all of a job's processes can read. No call waits for a key to appear."""

    def set(self, key: str, value: bytes) -> None: ...

    def get(self, key: str) -> bytes | None: ...

    def delete(self, key: str) -> None: ...

    def set_listed(self, folder: str, name: str, value: bytes) -> None:
        """Sets `folder/name`, and lists it for `values`. Such a key is never deleted."""

    def values(self, folder: str) -> list[bytes]:
        """The values of the keys that are listed in `folder`."""


class JaxStore:
    """The `KeyValueStore` of a client of JAX's coordination service."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def set(self, key: str, value: bytes) -> None:
        self._client.key_value_set_bytes(f"surefit/{key}", value, allow_overwrite=True)

    def get(self, key: str) -> bytes | None:
        try:
            return bytes(self._client.key_value_try_get_bytes(f"surefit/{key}"))
        except RuntimeError as error:
            if "NOT_FOUND" in str(error):
                return None
            raise

    def delete(self, key: str) -> None:
        self._client.key_value_delete(f"surefit/{key}")

    def set_listed(self, folder: str, name: str, value: bytes) -> None:
        self.set(f"{folder}/{name}", value)

    def values(self, folder: str) -> list[bytes]:
        return [value for _, value in self._client.key_value_dir_get_bytes(f"surefit/{folder}")]


class TorchStore:
    """The `KeyValueStore` of a `torch.distributed.Store`. That can't list keys, so a folder's own key names them."""

    def __init__(self, store: Any) -> None:
        self._store = store
        self._listed: list[str] = []

    def set(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> bytes | None:
        return bytes(self._store.get(key)) if self._store.check([key]) else None

    def delete(self, key: str) -> None:
        self._store.delete_key(key)

    def set_listed(self, folder: str, name: str, value: bytes) -> None:
        self.set(key := f"{folder}/{name}", value)
        if key not in self._listed:
            self._listed.append(key)
            self._store.append(folder, key + "\n")

    def values(self, folder: str) -> list[bytes]:
        keys = self.get(folder)
        return list(self._store.multi_get(keys.decode().splitlines())) if keys else []
