"""Checks that a parallel PyTorch run computes what one process would."""
