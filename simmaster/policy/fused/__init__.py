"""The built-in policy as the fused kernels run it. Only `support.py` may be imported before the kernels are ready."""
