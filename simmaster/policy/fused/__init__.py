"""The built-in policy as the fused kernels run it. Only `flat.py` may be imported before the kernels are ready."""
