"""A whole master: it balances CartPole by a rule, and prints each episode's return."""

import sys
import tempfile

from simmaster import SimulatorMaster, TransitionExperience, launch_simulators


class Master(SimulatorMaster):
    episodes_left = int(sys.argv[1]) if len(sys.argv) > 1 else 20

    def _on_state(self, state, ident):
        action = int(state[2] + 0.5 * state[3] > 0)  # Push the cart the way the pole is falling.
        self.clients[ident].memory.append(TransitionExperience(state, action, reward=None))
        self.reply(ident, action)

    def _on_episode_over(self, ident):
        memory = self.clients[ident].memory  # The master has filled in each reward.
        print(ident.decode(), sum(step.reward for step in memory))
        memory.clear()
        self.episodes_left -= 1
        if self.episodes_left == 0:
            self.stop()


with tempfile.TemporaryDirectory() as folder:
    pipes = f"ipc://{folder}/c2s", f"ipc://{folder}/s2c"
    with Master(*pipes) as master, launch_simulators("CartPole-v1", 4, *pipes, on_failure=master.stop):
        master.join()
