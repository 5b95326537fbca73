"""PPO on CartPole with prioritised replay of each simulator's recent steps."""

import gymnasium
import torch
from scaffold import addresses, mlp, set_up

from simmaster import BatchedPredictor
from simmaster.window import WindowMaster, WindowSimulator, window_loss

BATCH, SIMULATORS = 256, 8
REWARD_SCALE = 0.1  # The loss clips advantages to ±1.


class Simulator(WindowSimulator):
    def _build_player(self):
        return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda reward: reward * REWARD_SCALE)


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = mlp(2), mlp(1)

    def forward(self, states):
        """What a `WindowMaster` asks of its predictor: an action, its log-probability and the value."""
        log_probs = self.actor(states).log_softmax(1)
        actions = log_probs.exp().multinomial(1)
        return actions.squeeze(1), log_probs.gather(1, actions).squeeze(1), self.critic(states).squeeze(1)

    def judge(self, batch):
        """What `window_loss` needs: the log-probability of each row's action, the value and the entropy."""
        states, actions = torch.from_numpy(batch.state), torch.from_numpy(batch.action)
        log_probs = self.actor(states).log_softmax(1)
        entropy = -(log_probs.exp() * log_probs).sum(1)
        return log_probs.gather(1, actions[:, None]).squeeze(1), self.critic(states).squeeze(1), entropy


class Master(WindowMaster):  # Or PreviousEpisodeMaster, to replay each client's last whole episode too.
    class ClientState(WindowMaster.ClientState):
        length = 0

    def __init__(self, pipe_c2s, pipe_s2c, predictor, score):
        super().__init__(pipe_c2s, pipe_s2c, predictor, queue_size=2 * BATCH)
        self.score = score

    def _on_datapoint(self, ident):
        self.clients[ident].length += 1

    def _on_episode_over(self, ident):
        super()._on_episode_over(ident)
        self.score.add(self.clients[ident].length + 1)
        self.clients[ident].length = 0


def main():
    score = set_up(__doc__)
    network = Network()
    optimizer = torch.optim.Adam(network.parameters(), 1e-3, eps=1e-4, fused=True)
    with addresses() as pipes, BatchedPredictor(network) as predictor, Master(*pipes, predictor, score) as master:
        for idx in range(SIMULATORS):
            Simulator(idx, *pipes).start()  # They end when this process does.
        while not score.done:
            batch = master.take(BATCH)
            optimizer.zero_grad()
            window_loss(batch, *network.judge(batch), entropy_coef=0.001).backward()
            optimizer.step()
    score.exit()


if __name__ == "__main__":
    main()
