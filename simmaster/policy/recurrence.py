"""A policy's memory within an episode."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear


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
        if torch._C._are_functorch_transforms_active():
            return self._step_written_out(inputs, state)
        if isinstance(self.cell, nn.GRUCell):
            state = self.cell(inputs, state)
            return state, state
        memory, cells = self.cell(inputs, state.chunk(2, 1))
        return memory, torch.cat([memory, cells], 1)

    def _step_written_out(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The same, for vmap, which cannot batch torch's cells."""
        cell = self.cell
        memory, cells = state[:, : cell.hidden_size], state[:, cell.hidden_size :]
        seen, recalled = linear(inputs, cell.weight_ih, cell.bias_ih), linear(memory, cell.weight_hh, cell.bias_hh)
        if isinstance(cell, nn.GRUCell):
            reset, keep, _ = (seen + recalled).sigmoid().chunk(3, 1)
            memory = (1 - keep) * (seen.chunk(3, 1)[2] + reset * recalled.chunk(3, 1)[2]).tanh() + keep * memory
            return memory, memory
        write, keep, new, show = (seen + recalled).chunk(4, 1)
        cells = keep.sigmoid() * cells + write.sigmoid() * new.tanh()
        memory = show.sigmoid() * cells.tanh()
        return memory, torch.cat([memory, cells], 1)
