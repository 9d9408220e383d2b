"""Adaptors read a framework's own metadata, and say in a `StateMap` where it keeps each weight."""

from rankwise._check.adaptors import colossalai, deepspeed, megatron  # noqa: F401 (they register)
