"""Fast paths. Each computes what a plain PyTorch layer does, and `layers.py` chooses among them."""
