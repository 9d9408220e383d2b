"""Plain PyTorch programs, each honest unless its Setup names one of its bugs."""
