"""The GRU or LSTM of a recurrent policy."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear


class Recurrence(nn.Module):
    """A GRU or an LSTM. Its state is one row of numbers, all 0 when an episode begins.

    It outputs its input concatenated with the hidden state, so a task that needs no memory is learned no slower.
    """

    def __init__(self, kind: str, inputs: int, units: int) -> None:
        super().__init__()
        self.cell = nn.GRUCell(inputs, units) if kind == "gru" else nn.LSTMCell(inputs, units)
        self.features = inputs + units
        self.state_size = units if kind == "gru" else 2 * units
        for name, parameter in self.cell.named_parameters():
            for gate in torch.split(parameter.data, units):
                (nn.init.orthogonal_ if name.startswith("weight") else nn.init.zeros_)(gate)
        # The second gate of both says how much to keep. It starts open (Jozefowicz et al. 2015).
        self.cell.bias_hh.data[units : 2 * units] = 1.0

    def forward(self, inputs: Tensor, state: Tensor, first: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the output features and the final recurrent state.

        With `first` None, this is a single step. Otherwise `inputs` is [time × segment, features], and the state
        is reset wherever `first`, [time, segment], marks the start of an episode.
        """
        if first is None:
            # The copy is aligned, as NumPy's arrays may not be, and a product's last bits depend on that.
            hidden, state = self._step(inputs, state.clone())
        else:
            steps = []
            for row, goes_on in zip(torch.split(inputs, len(state)), (~first).unsqueeze(2).float(), strict=True):
                hidden, state = self._step(row, state * goes_on)
                steps.append(hidden)
            hidden = torch.cat(steps)
        return torch.cat([inputs, hidden], 1), state

    def _step(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        if torch._C._are_functorch_transforms_active():
            return self._step_written_out(inputs, state)
        if isinstance(self.cell, nn.GRUCell):
            state = self.cell(inputs, state)
            return state, state
        hidden, cells = self.cell(inputs, state.chunk(2, 1))
        return hidden, torch.cat([hidden, cells], 1)

    def _step_written_out(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Take one step of the cell by its formulas, for vmap, which cannot batch torch's cells."""
        cell = self.cell
        hidden, cells = state[:, : cell.hidden_size], state[:, cell.hidden_size :]
        seen, recalled = linear(inputs, cell.weight_ih, cell.bias_ih), linear(hidden, cell.weight_hh, cell.bias_hh)
        if isinstance(cell, nn.GRUCell):
            reset, keep, _ = (seen + recalled).sigmoid().chunk(3, 1)
            hidden = (1 - keep) * (seen.chunk(3, 1)[2] + reset * recalled.chunk(3, 1)[2]).tanh() + keep * hidden
            return hidden, hidden
        write, keep, new, show = (seen + recalled).chunk(4, 1)
        cells = keep.sigmoid() * cells + write.sigmoid() * new.tanh()
        hidden = show.sigmoid() * cells.tanh()
        return hidden, torch.cat([hidden, cells], 1)
