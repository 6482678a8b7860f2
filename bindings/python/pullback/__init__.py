"""Ops of pullback, for PyTorch: see the module `torch` of this package."""

# The extension is not loaded here. PyTorch must come first, so that both use the cuBLASLt that it was shipped with.
