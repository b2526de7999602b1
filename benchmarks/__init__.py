import os

# JAX would otherwise take most of a GPU's memory, and leave none to PyTorch.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
