"""Hooks into a running PyTorch program, and reads it. `_check` and `_record` share these."""
