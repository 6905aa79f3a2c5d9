"""Reads programs from `torch.export`, as tensor expressions. Only a live program needs PyTorch."""
