"""Fused CPU kernels, in Numba, for the built-in MLP, GRU, LSTM, heads and critics, PPO's loss, Adam and images.

With a small network, torch spends its time on the cost of each operation and not on arithmetic. A kernel does all the
operations in one call, for any shapes, and does not hold the interpreter lock. The torch code is the definition, and
tests hold the kernels equal to it. Throughout, `d_x` is the loss's gradient with respect to `x`.

Importing a module of kernels compiles it, unless it is cached. Ask `loading.Kernels` first.
"""
