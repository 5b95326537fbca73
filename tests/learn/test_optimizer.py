import copy

import torch

from simmaster.learn.optimizer import Adam


def test_it_takes_torchs_steps_and_carries_on_from_its_state():
    torch.manual_seed(0)
    ours = torch.nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    theirs, image = copy.deepcopy(ours).to(memory_format=torch.contiguous_format), torch.randn(2, 3, 5, 5)
    reference, state = torch.optim.Adam(theirs.parameters(), 0.01, eps=1e-5), {}
    for _ in range(5):
        adam = Adam(dict(ours.named_parameters()), 1e-5)
        adam.load_state_dict(state)
        for network in (ours, theirs):
            network.zero_grad()
            network(image).sin().sum().backward()
        adam.step(0.01, divisor=adam.gradient_norm() / 0.1, skip=torch.tensor(False))
        adam.step(0.01, divisor=torch.tensor(1.0), skip=torch.tensor(True))
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.1)
        reference.step()
        state = {name: value.contiguous() for name, value in adam.state_dict().items()}
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
