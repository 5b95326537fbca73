"""A policy's memory within an episode."""

import torch
from torch import Tensor, nn


class Recurrence(nn.Module):
    """A GRU or an LSTM. Its state is one row of numbers, all 0 when an episode begins.

    The output is the input beside the memory, so what needs no memory is learned as fast as without one.
    """

    def __init__(self, kind: str, inputs: int, units: int) -> None:
        super().__init__()
        self.cell = nn.GRUCell(inputs, units) if kind == "gru" else nn.LSTMCell(inputs, units)
        self.features = inputs + units
        self.state_size = units if kind == "gru" else 2 * units
        for name, parameter in self.cell.named_parameters():
            for gate in torch.split(parameter.data, units):
                nn.init.orthogonal_(gate) if name.startswith("weight") else nn.init.zeros_(gate)
        # The second gate of both says how much to keep. It starts open (Jozefowicz et al. 2015).
        self.cell.bias_hh.data[units : 2 * units] = 1.0

    def forward(self, inputs: Tensor, state: Tensor, first: Tensor | None) -> tuple[Tensor, Tensor]:
        """Features and the last state. Without `first`, one step of [rows, ...]; with it, [time × segment, ...]."""
        if first is None:
            # The copy is aligned, as NumPy's arrays may not be, and a product's last bits depend on that.
            memory, state = self._step(inputs, state.clone())
        else:
            memories = []
            for row, goes_on in zip(torch.split(inputs, len(state)), (~first).unsqueeze(2).float(), strict=True):
                memory, state = self._step(row, state * goes_on)
                memories.append(memory)
            memory = torch.cat(memories)
        return torch.cat([inputs, memory], 1), state

    def _step(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        if isinstance(self.cell, nn.GRUCell):
            state = self.cell(inputs, state)
            return state, state
        memory, cells = self.cell(inputs, state.chunk(2, 1))
        return memory, torch.cat([memory, cells], 1)
