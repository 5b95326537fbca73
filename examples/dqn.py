"""Double DQN with a replay buffer and n-step returns on CartPole, on the per-client hooks and `BatchedPredictor`."""

import copy

import numpy as np
import torch
from scaffold import addresses, mlp, set_up

from simmaster import BatchedPredictor, SimulatorMaster, TransitionExperience, launch_simulators

GAMMA, N_STEPS, BATCH, CAPACITY = 0.99, 16, 256, 200_000
STEPS_AN_UPDATE, UPDATES_A_TARGET, EXPLORATION_STEPS = 16, 50, 20_000
REWARD_SCALE = 0.05  # So that values stay near 1.
RATES = [30_000, 80_000], [1e-3, 1e-4]  # Steps, and the learning rate at each.


class Replay:
    """Rows of (state, action, return so far, state to bootstrap from, its discount)."""

    def __init__(self):
        shapes = [((4,), np.float32), ((), np.int64), ((), np.float32), ((4,), np.float32), ((), np.float32)]
        self.columns = [np.zeros((CAPACITY, *shape), dtype) for shape, dtype in shapes]
        self.added = 0

    def add(self, *row):
        for column, value in zip(self.columns, row, strict=True):
            column[self.added % CAPACITY] = value
        self.added += 1

    def sample(self, rng):
        rows = rng.integers(min(self.added, CAPACITY), size=BATCH)
        return [torch.from_numpy(column[rows]) for column in self.columns]


class Master(SimulatorMaster):
    """It learns inside its hooks, so that acting never runs ahead of learning."""

    class ClientState(SimulatorMaster.ClientState):
        score = 0.0

    def __init__(self, pipe_c2s, pipe_s2c, network, predictor, score):
        super().__init__(pipe_c2s, pipe_s2c)
        self.network, self.target, self.predictor, self.score = network, copy.deepcopy(network), predictor, score
        self.optimizer = torch.optim.Adam(network.parameters(), fused=True)
        self.replay, self.rng, self.updates = Replay(), np.random.default_rng(score.options.seed), 0

    def _on_state(self, state, ident):
        client = self.clients[ident]
        if len(client.memory) == N_STEPS:
            self.remember_oldest(client, state, GAMMA)
        explore = self.rng.random() < max(0.002, 1 - self.replay.added / EXPLORATION_STEPS)
        guess = int(self.rng.integers(2))

        def act(future):
            action = guess if explore else int(future.result().argmax())
            client.memory.append(TransitionExperience(state, action, None))
            self.reply(client, action)

        self.predictor.put_task([state], act)

    def _on_episode_over(self, ident):
        client = self.clients[ident]
        while client.memory:
            self.remember_oldest(client, client.final_state, GAMMA if client.truncated else 0.0)
        self.score.add(client.score)
        client.score = 0.0
        if self.score.done:
            self.stop()

    def remember_oldest(self, client, next_state, last_discount):
        ret = REWARD_SCALE * sum(GAMMA**age * step.reward for age, step in enumerate(client.memory))
        discount = GAMMA ** (len(client.memory) - 1) * last_discount
        oldest = client.memory.pop(0)
        client.score += oldest.reward
        self.replay.add(oldest.state, oldest.action, ret, next_state, discount)
        if self.replay.added > BATCH and self.replay.added % STEPS_AN_UPDATE == 0:
            self.learn()

    def learn(self):
        states, actions, returns, next_states, discounts = self.replay.sample(self.rng)
        with torch.no_grad():
            best = self.network(next_states).argmax(1, keepdim=True)
            targets = returns + discounts * self.target(next_states).gather(1, best).squeeze(1)
        values = self.network(states).gather(1, actions[:, None]).squeeze(1)
        self.optimizer.param_groups[0]["lr"] = np.interp(self.replay.added, *RATES)
        self.optimizer.zero_grad()
        torch.nn.functional.mse_loss(values, targets).backward()
        self.optimizer.step()
        self.updates += 1
        if self.updates % UPDATES_A_TARGET == 0:
            self.target.load_state_dict(self.network.state_dict())


def main():
    score = set_up(__doc__)
    network = mlp(2, width=128, activation=torch.nn.ReLU)
    with (
        addresses() as pipes,
        BatchedPredictor(network) as predictor,
        Master(*pipes, network, predictor, score) as master,
        launch_simulators("CartPole-v1", 32, *pipes, seed=score.options.seed, on_failure=master.stop),
    ):
        master.join()
    score.exit()


if __name__ == "__main__":
    main()
