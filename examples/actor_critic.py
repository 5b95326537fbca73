"""An n-step actor-critic on CartPole, written as for tensorpack: a process for each environment,
`_process_msg`, a predictor's callbacks, `send_queue`, and a queue of rows for the training loop.
"""

import queue

import gymnasium
import numpy as np
import torch
from scaffold import addresses, mlp, set_up

from simmaster import BatchedPredictor, SimulatorMaster, SimulatorProcess, TransitionExperience, dumps

GAMMA, STEPS, BATCH, SIMULATORS = 0.99, 20, 128, 8
REWARD_SCALE = 0.1


class Simulator(SimulatorProcess):
    def _build_player(self):
        return gymnasium.make("CartPole-v1")


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = mlp(2), mlp(1)

    def forward(self, states):
        return self.actor(states).softmax(1), self.critic(states).squeeze(1)


class Master(SimulatorMaster):
    class ClientState(SimulatorMaster.ClientState):
        score = 0.0

    def __init__(self, pipe_c2s, pipe_s2c, predictor, score):
        super().__init__(pipe_c2s, pipe_s2c)
        self.predictor, self.score = predictor, score
        self.rows = queue.Queue(2 * BATCH)  # When it is full the master waits, which bounds the lag.
        self.rng = np.random.default_rng(score.options.seed)

    def _process_msg(self, client, state, reward, is_over):
        if client.memory:
            client.memory[-1].reward = reward * REWARD_SCALE
            client.score += reward
        if is_over:
            # A time limit is not a death.
            self.queue_rows(
                client, self.predictor.put_task([client.final_state]).result()[1] if client.truncated else 0
            )
            self.score.add(client.score)
            client.score = 0.0
        elif len(client.memory) > STEPS:
            last = client.memory.pop()
            self.queue_rows(client, last.value)
            client.memory.append(last)

        def act(future):
            probabilities, value = future.result()
            action = int(self.rng.random() < probabilities[1])
            client.memory.append(TransitionExperience(state, action, None, value=value, prob=probabilities[action]))
            self.send_queue.put([client.ident, dumps(action)])

        self.predictor.put_task([state], act)

    def queue_rows(self, client, ret):
        while client.memory:
            step = client.memory.pop()
            ret = step.reward + GAMMA * ret
            while not self.stopping:
                try:
                    self.rows.put((step.state, step.action, np.float32(ret), step.prob), timeout=0.1)
                    break
                except queue.Full:
                    pass


def main():
    score = set_up(__doc__)
    network = Network()
    optimizer = torch.optim.Adam(network.parameters(), 2e-3, eps=1e-3, fused=True)
    with addresses() as pipes, BatchedPredictor(network) as predictor, Master(*pipes, predictor, score) as master:
        for idx in range(SIMULATORS):
            Simulator(idx, *pipes).start()  # They end when this process does.
        while not score.done:
            rows = [master.rows.get(timeout=60) for _ in range(BATCH)]
            states, actions, returns, old = (torch.from_numpy(np.array(column)) for column in zip(*rows, strict=True))
            probabilities, values = network(states)
            chosen = probabilities.gather(1, actions[:, None]).squeeze(1)
            weight = ((chosen / old).clamp(max=10) * (returns - values)).detach()
            entropy = -(probabilities * (probabilities + 1e-6).log()).sum(1)
            loss = -weight * (chosen + 1e-6).log() - 0.001 * entropy + 0.5 * (values - returns) ** 2
            optimizer.zero_grad()
            loss.mean().backward()
            optimizer.step()
    score.exit()


if __name__ == "__main__":
    main()
