"""A whole policy: attention over a padded list of entities, and an action whose second choice depends on its first.

    python examples/attention_policy.py            # It finds nearly every treasure.
    python examples/attention_policy.py --shipped  # Two independent choices cannot.

From the command line: env.id=examples/attention_policy.py:Chests policy.class=examples/attention_policy.py:Burglar
"""

import sys

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

import simmaster

MOST_CHESTS, COLOURS, TRIES = 5, 5, 30


class Chests(gymnasium.Env):
    """One of two to five chests holds a treasure. Each step tries a key in a chest, and a wrong key ends the episode.

    Nothing shows which chests have been tried, so the best policy picks one at random, and then the key of its colour.
    """

    observation_space = spaces.Dict(
        colours=spaces.MultiBinary([MOST_CHESTS, COLOURS]), present=spaces.MultiBinary(MOST_CHESTS)
    )
    action_space = spaces.Dict(chest=spaces.Discrete(MOST_CHESTS), key=spaces.Discrete(COLOURS))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        count = self.np_random.integers(2, MOST_CHESTS + 1)
        self.colours = self.np_random.permutation(COLOURS)[:MOST_CHESTS]
        self.treasure, self.tries = self.np_random.integers(count), 0
        present = np.int8(np.arange(MOST_CHESTS) < count)
        self.seen = {"colours": np.eye(COLOURS, dtype=np.int8)[self.colours] * present[:, None], "present": present}
        self.info = {"action_mask": {"chest": present}}
        return self.seen, self.info

    def step(self, action):
        self.tries += 1
        fits = action["key"] == self.colours[action["chest"]]
        found = fits and action["chest"] == self.treasure
        return self.seen, float(found), bool(found or not fits), self.tries == TRIES, self.info


class Burglar(simmaster.Policy):
    def setup(self, width=32):
        self.embed = nn.Linear(COLOURS, width)
        self.attend = nn.TransformerEncoderLayer(width, 2, width, batch_first=True)
        self.pointer = nn.Linear(width, 1)
        self.key = self.build_distribution(width, "key")
        self.critic = nn.Linear(width, 1)

    def encode(self, observation, state):
        """The features are a vector for each chest. The value comes from their mean."""
        present = observation["present"]
        chests = self.attend(self.embed(observation["colours"]), src_key_padding_mask=present == 0)
        mean = (chests * present[..., None]).sum(1) / present.sum(1, keepdim=True)
        return chests, self.critic(mean).squeeze(1), state

    def sample(self, chests, noise, mask):
        """With Gumbel noise, the largest noisy log-probability is a sample."""
        log_probs = self.chest_log_probs(chests, mask)
        chest = (log_probs + noise["chest"]).argmax(1)
        key, key_log_prob = self.key.sample(pick(chests, chest), noise["key"], mask["key"])
        return {"chest": chest, "key": key}, pick(log_probs, chest) + key_log_prob

    def score(self, chests, action, mask):
        """The key's entropy is that given the chest which was chosen, which is right on average."""
        log_probs = self.chest_log_probs(chests, mask)
        key_log_prob, key_entropy = self.key.score(pick(chests, action["chest"]), action["key"], mask["key"])
        return pick(log_probs, action["chest"]) + key_log_prob, key_entropy - (log_probs.exp() * log_probs).sum(1)

    def chest_log_probs(self, chests, mask):
        return self.pointer(chests).squeeze(2).masked_fill(~mask["chest"], -1e9).log_softmax(1)


def pick(entries, index):
    """Return one entry of each row."""
    return entries[torch.arange(index.shape[0], device=index.device), index]


if __name__ == "__main__":
    policy = {} if "--shipped" in sys.argv else {"class": Burglar}
    config = {"env": {"id": Chests}, "policy": policy, "run": {"steps": 100_000, "stop_at_return": 0.95}}
    summary = simmaster.train(config)
    print(f"After {summary['steps']:,} steps, it finds this share of the treasures: {summary['return_mean']:.2f}")
