"""tensorpack's per-client hooks (`_on_state` and the rest), `ClientState` and `TransitionExperience`."""

from typing import Any


class TransitionExperience:
    """One step of one client. Each extra keyword becomes an attribute."""

    def __init__(self, state: Any, action: Any, reward: float | None, **extra: Any) -> None:
        self.state, self.action, self.reward = state, action, reward
        vars(self).update(extra)

    def __getattr__(self, name: str) -> Any:  # Only reached for a name that was never set.
        raise AttributeError(f"this TransitionExperience has no {name!r}; it has {', '.join(vars(self))}")


class ClientState:
    """A master's data for one client. Subclasses manage `memory` and `prev_episode`; the master sets the rest."""

    ident: bytes
    truncated = False
    """The last episode ended at a time limit, so its return should be bootstrapped from `final_state`."""
    final_state: Any = None
    """The last episode's last state, if the client sent it."""
    action_mask: Any = None
    """The legal actions in the current state, if the client sent them."""
    info: Any = None
    """What a plain request carried as `info`."""

    def __init__(self) -> None:
        self.memory: list[Any] = []
        self.prev_episode: list[Any] = []


class ClientHooks:
    """The part of `SimulatorMaster` that keeps each client's state and calls its hooks in order."""

    ClientState: type[Any] = ClientState

    def __init__(self) -> None:
        self.clients: dict[bytes, Any] = {}
        """A `ClientState` for each client, by ident."""
        self.__whole_messages = type(self)._process_msg is not ClientHooks._process_msg
        self.__acted = False
        self.__last_rewards: dict[bytes, float] = {}

    # For subclasses to override.

    def _on_state(self, state: Any, ident: bytes) -> None:
        """Override this to choose an action for a client's `state`, and send it with `reply`, now or later."""
        raise NotImplementedError(f"{type(self).__name__} must override _on_state, _process_msg or _on_batch")

    def _on_datapoint(self, ident: bytes) -> None:
        """Called when a client's latest step has received its reward, and the episode continues."""

    def _on_episode_over(self, ident: bytes) -> None:
        """Called when a client's latest step has received its reward, and has ended the episode."""

    def _on_client_lost(self, ident: bytes) -> None:
        """Called when a client has died, timed out or restarted. Its `ClientState` is deleted afterwards."""

    def _process_msg(self, client: Any, state: Any, reward: float, is_over: bool) -> None:
        """Record the last step's `reward`, call `_on_datapoint` or `_on_episode_over`, then call `_on_state`.

        Override it to replace all three, as in tensorpack. With `is_over`, `state` is the next episode's first.
        """
        if self.__acted:
            self.__complete_step(client, reward, is_over)
        self._on_state(state, client.ident)

    # For the master to call.

    def _enter_client(self, ident: bytes) -> None:
        try:
            client = self.clients[ident]  # A subclass may have made it a defaultdict.
        except KeyError:
            client = self.clients[ident] = self.ClientState()
        for name in ("memory", "prev_episode", "truncated", "final_state", "action_mask", "info"):
            if not hasattr(client, name):  # Its class need not derive from ours.
                setattr(client, name, getattr(ClientState(), name))
        client.ident = ident

    def _leave_client(self, ident: bytes) -> None:
        self._on_client_lost(ident)
        self.clients.pop(ident, None)
        self.__last_rewards.pop(ident, None)

    def _deliver_ending(self, client: Any, reward: float, truncated: bool, final_state: Any) -> None:
        client.truncated, client.final_state = truncated, final_state
        if self.__whole_messages:
            self.__last_rewards[client.ident] = reward  # Told with the next state.
        else:
            self.__complete_step(client, reward, True)

    def _deliver_state(self, client: Any, state: Any, reward: float | None) -> None:
        """Pass a state to `_process_msg`. `reward` is None if the state begins an episode."""
        is_over = reward is None and client.ident in self.__last_rewards
        if is_over:
            reward = self.__last_rewards.pop(client.ident)
        self.__acted = reward is not None
        self._process_msg(client, state, reward or 0.0, is_over)

    def __complete_step(self, client: Any, reward: float, is_over: bool) -> None:
        if client.memory:
            client.memory[-1].reward = reward
        if is_over:
            self._on_episode_over(client.ident)
        else:
            self._on_datapoint(client.ident)
