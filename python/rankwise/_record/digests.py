"""Tells which tensors have changed since they were last written."""

from typing import Any

import torch

from rankwise._host_memory import fingerprint
from rankwise._program.tensors import local_part


class Digests:
    def __init__(self) -> None:
        self._taken: dict[str, dict[str, Any]] = {}

    def take(self, name: str, tensor: torch.Tensor) -> bool:
        """Returns whether this rank's part is new or has changed."""
        then, now = self._taken.get(name), described(tensor)
        if now:
            self._taken[name] = now
        return bool(now) and now != then

    def retake(self, name: str, tensor: torch.Tensor) -> bool:
        """The same, but only of a tensor that was taken before, in the same shape."""
        then, local = self._taken.get(name), local_part(tensor)
        is_alike = then and local and then["shape"] == list(local.values.shape)
        return bool(is_alike) and self.take(name, tensor)


def described(tensor: torch.Tensor) -> dict[str, Any] | None:
    """The digest, dtype and shape of this rank's part."""
    local = local_part(tensor)
    return None if local is None else fingerprint(local.values)
