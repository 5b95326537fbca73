"""Every config key, with its type, default and meaning.

Some defaults depend on the environment; `simmaster.config.defaults` fills those in.
"""

import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from simmaster.config.addresses import Address, is_private
from simmaster.config.algorithms import AlgorithmConfig, AnyAlgorithm, FiniteDifferencesConfig, PPOConfig
from simmaster.config.section import Section
from simmaster.config.values import (
    AS_LIST,
    OR_NULL,
    Auto,
    Count,
    Fraction,
    Kwargs,
    NameOrCallable,
    Natural,
    Patterns,
    Positive,
    Real,
    Text,
    auto_or,
    one_of,
    shipped_or_reference,
)
from simmaster.errors import brief, name_of, suggest

MAX_CLIENTS = 1 << 16
"""The most that one master serves."""
MAX_INFO_NAMES = 64
_PROVING_STEPS = 32
DEFAULT_POLICY = "default"
"""The name of a run's only policy, unless `policies:` gives another."""


class AtariConfig(Section):
    """Preprocessing for ale-py's games. The last two keys work on any environment."""

    size: Count = 84
    """Frames are grey, and this many pixels square."""
    stack: Count = 4
    """Frames in one observation."""
    frame_skip: Count = 4
    """Emulator frames for each step. The last two are max-pooled."""
    noop_max: Natural = 30
    """A game starts with up to this many idle frames."""
    sticky_actions: Annotated[Fraction | None, OR_NULL] = None
    """The chance that a frame repeats the previous action. By default the id's own: 0.25 for v5, 0 for v4."""
    clip_rewards: bool = False
    """Learn from each reward's sign. Reported scores are never clipped. On by default for Atari."""
    life_loss: bool = False
    """Learn as if a fall in `info["lives"]` ended the episode. The game goes on. On by default for Atari."""


class CallConfig(Section):
    """A wrapper or a callback. With no arguments, its `id` alone will do."""

    id: NameOrCallable
    """A reference to it."""
    kwargs: Kwargs = {}
    """Its arguments, beside those that it is always given."""

    @model_validator(mode="before")
    @classmethod
    def _allow_bare_id(cls, given: Any) -> Any:
        return {"id": given} if isinstance(given, str) or callable(given) else given


class EnvConfig(Section):
    """What is simulated."""

    id: NameOrCallable | None = None
    """A Gymnasium id, or a reference to a callable that returns an environment."""
    kwargs: Kwargs = {}
    """Arguments for the environment."""
    wrappers: Annotated[list[CallConfig], AS_LIST] = []
    """Applied in order, so the first is the innermost."""
    count: Annotated[Count, Field(le=MAX_CLIENTS)] = 32
    """Environments, over all simulators."""
    atari: AtariConfig = AtariConfig()
    params: dict[str, JsonValue] = {}
    """The options for each reset, until a callback changes them."""
    info_keys: Annotated[list[Text], AS_LIST, Field(max_length=MAX_INFO_NAMES)] = []
    """Numeric entries of each step's info, to keep in segments."""
    observation_space: dict[str, Any] | None = None
    """With `action_space`, it stands in for `id` when every simulator is an outside one."""
    action_space: dict[str, Any] | None = None
    """As in {type: discrete, n: 2} or {type: box, low: -1, high: 1, shape: [4], dtype: float32}."""

    @property
    def name(self) -> str:
        """A short one, to show."""
        return "outside simulators" if self.id is None else name_of(self.id)


def _address(value: Any) -> str | None:
    return None if value is None else Address.parse(value, any_port=True).pair[0]


class SimulatorsConfig(Section):
    """The processes that step the environments."""

    processes: Annotated[int | Auto, auto_or(Natural)] = "auto"
    """`auto` is one for each usable core but one. 0 steps the environments on the caller's thread, for a debugger."""
    groups: Annotated[int | Auto, auto_or(Count)] = "auto"
    """Groups of environments, in all. One steps while another waits for actions. `auto` is two a process."""
    timeout_seconds: Positive = 60.0
    """The limit on one environment's step or reset."""
    startup_seconds: Positive = 300.0
    """The limit on starting a simulator and building its environments."""
    max_restarts: Natural = 3
    """Of one simulator in a row, before the run fails. A completed segment clears the count."""
    launcher: Annotated[str, one_of("local", "ray", "none")] = "local"
    """`ray` makes each simulator a Ray actor. `none` starts no simulators, and waits for outside ones at `listen`."""
    ray_address: Annotated[Text | None, OR_NULL] = None
    """The Ray cluster to use. By default the one that this process has joined, or else a new one on this machine."""
    listen: Annotated[str | None, BeforeValidator(_address), OR_NULL] = None
    """tcp://HOST:PORT. PULL binds PORT and ROUTER binds PORT + 1. Port 0 is any free pair."""
    keys: Annotated[Text | None, OR_NULL] = None
    """A folder from `simmaster keygen`. Only the clients that it allows can connect, and all is encrypted."""
    insecure: bool = False
    """Allows `listen` beyond loopback without `keys`, where anyone who can reach the ports can feed the run."""


_NETWORKS = ("auto", "mlp", "quick_cnn", "nature_cnn", "impala_resnet")


class PolicyConfig(Section):
    """The network."""

    network: Annotated[str | Callable[..., Any], shipped_or_reference(*_NETWORKS)] = "auto"
    """A shipped name or a reference. `auto` is `nature_cnn` from 64 pixels a side, `quick_cnn` from 16, or `mlp`."""
    network_kwargs: Kwargs = {}
    """`mlp` takes `hidden` (default [64, 64]) and `activation` (tanh or relu); the CNNs `features` too."""
    recurrent: Annotated[str, one_of("none", "gru", "lstm")] = "none"
    """A memory after the network, whose state the master keeps for each client."""
    recurrent_size: Count = 64
    """Its number of units."""
    normalize_observations: Annotated[bool | Auto, auto_or(bool)] = "auto"
    """Standardise each number by its running mean and variance. `auto` only scales the pixels for a large network."""
    observation_clip_range: Positive = 10.0
    """A standardised number, other than a pixel, is clipped to ± this."""
    critic_only: Annotated[list[str | int], AS_LIST] = []
    """Keys of a Dict observation that the value sees and the actor does not."""
    image_layout: Annotated[str, one_of("auto", "channels_first", "channels_last")] = "auto"
    """`auto` takes the shorter of an image's first and last axes for its channels."""
    load: Annotated[Text | None, OR_NULL] = None
    """A run folder, or one of its checkpoints, to take the first weights and statistics from."""
    load_name: Annotated[Text | None, OR_NULL] = None
    """Which of that run's policies. By default its only one, or the one with this policy's name."""


class SelfPlayConfig(Section):
    """Games against the policy's own past."""

    pool: Count = 10
    """Snapshots to draw an opponent from. A new one replaces the oldest."""
    every_steps: Count = 20_000
    """The run's steps between snapshots."""
    latest: Fraction = 0.5
    """The chance that its opposing agents are played by the policy as it is now, and are learned from too."""
    teams: Patterns = []
    """A pattern for each set of agents that play together. Any other agent plays for itself."""


def _switch(value: Any) -> Any:
    return ({} if value else None) if isinstance(value, bool) else value


class NamedPolicyConfig(PolicyConfig):
    """An entry of `policies:`. Each key of `policy:` that it gives replaces the shared one."""

    sparse = True

    agents: Patterns = []
    """The agents that it plays. If no entry has any, agents with equal spaces share a policy."""
    train: bool = True
    """Whether it learns. If not, its weights and statistics never change."""
    algorithm: dict[str, Any] = {}
    """Changes to `algorithm`."""
    self_play: Annotated[SelfPlayConfig | None, BeforeValidator(_switch), OR_NULL] = None


class MasterConfig(Section):
    """The user's subclass of `TrainingMaster`."""

    class_: NameOrCallable = Field(alias="class")
    """A reference to it."""
    kwargs: Kwargs = {}
    """Arguments for its constructor."""


class EvalConfig(Section):
    """Periodic evaluation, beside training and on environments of its own."""

    every_steps: Count = 100_000
    """The steps between evaluations. There is one more at the end."""
    episodes: Count = 10
    """Whole games in each."""
    greedy: bool = False
    """Take the likeliest action, not a sample."""
    max_steps: Count = 100_000
    """An episode that lasts this long is scored as it stands."""
    env: dict[str, Any] = {}
    """Changes to `env`."""
    random: Patterns = []
    """Agents that take random legal actions, in place of their policy's."""


def _device(value: Any) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d?))?", name := str(value).lower()):
        raise ValueError(f"cannot be {brief(value)}. {suggest(name, ['auto', 'cpu', 'cuda', 'cuda:1'])}")
    return name


Device = Annotated[str, BeforeValidator(_device)]


class RunConfig(Section):
    """Where a run lives and when it stops. The first rule to be met stops it."""

    dir: Annotated[Text | None, OR_NULL] = None
    """The run folder. By default `runs/<config name>-<time>`. One that holds a run is resumed."""
    seed: Natural = 0
    """Seeds the environments, the first weights and the sampling."""
    steps: Count = 1_000_000
    """Stop after this many agent steps, those before a resume included."""
    seconds: Annotated[Positive | None, OR_NULL] = None
    """Stop after training for this long. Neither start-up nor the time before a resume is counted."""
    stop_at_return: Annotated[Real | None, OR_NULL] = None
    """Stop once the mean over a full window of episodes reaches this."""
    return_window: Count = 100
    """Episodes in `return_mean`."""
    device: Device = "auto"
    """`cpu`, `cuda` or `cuda:N`, for both predictor and learner. `auto` is CUDA when present."""
    precision: Annotated[str, one_of("auto", "fp32", "bf16")] = "auto"
    """Of the network's layers. `auto` is `bf16` for the shipped CNNs that gain by it on this device."""
    deterministic: bool = False
    """Make the same seed give the same weights, to the bit, whatever the timing and the number of processes."""
    checkpoint_seconds: Positive = 60.0
    """The time between checkpoints."""
    keep_every_steps: Annotated[Count | None, OR_NULL] = None
    """Write a checkpoint that is never deleted, this often."""
    callbacks: Annotated[list[CallConfig], AS_LIST] = []
    """Each is called with `(run, metrics)` at each report."""


class Config(Section):
    """A whole experiment."""

    env: EnvConfig
    simulators: SimulatorsConfig = SimulatorsConfig()
    policy: PolicyConfig = PolicyConfig()
    policies: dict[str, NamedPolicyConfig] = {}
    algorithm: AnyAlgorithm = PPOConfig()
    master: Annotated[MasterConfig | None, OR_NULL] = None
    eval: Annotated[EvalConfig | None, OR_NULL] = None
    run: RunConfig = RunConfig()

    @property
    def evolves(self) -> bool:
        """Whether it trains by finite differences, with workers in place of simulators."""
        return isinstance(self.algorithm, FiniteDifferencesConfig)

    @property
    def on_segments(self) -> AlgorithmConfig:
        """`algorithm`, for code that only the other algorithms reach."""
        assert isinstance(self.algorithm, AlgorithmConfig)
        return self.algorithm

    @property
    def proving_steps(self) -> int:
        """A simulator or a worker that lives for this many steps has made progress."""
        return self.algorithm.segment_steps if isinstance(self.algorithm, AlgorithmConfig) else _PROVING_STEPS

    @model_validator(mode="after")
    def _check_finite_differences(self) -> "Config":
        named = any(str(each.algorithm.get("name")).lower() == "finite_differences" for each in self.policies.values())
        unfit = {
            "policies": self.policies,
            "master": self.master,
            "run.deterministic": self.run.deterministic,
            "run.precision=bf16": self.run.precision == "bf16",
            "simulators that are programs of your own": self.env.id is None,
        }
        for key in [key for key, given in unfit.items() if given] if self.evolves or named else ():
            raise ValueError(f"finite_differences cannot be used with {key}")
        return self

    @model_validator(mode="after")
    def _check_policies(self) -> "Config":
        for name, entry in self.policies.items():
            if not re.fullmatch(r"[\w-]{1,64}", name):
                raise ValueError(f"policies: {brief(name)} cannot be a name. Use up to 64 letters, digits, _ and -")
            if not entry.agents and any(other.agents for other in self.policies.values()):
                hint = suggest(name, [key for key, other in self.policies.items() if other.agents])
                raise ValueError(f"policies.{name}.agents is required. {hint * hint.startswith('Did')}".strip())
            if entry.self_play is not None and not entry.train:
                raise ValueError(f"policies.{name}.self_play needs train: true, since a frozen policy has no past")
        return self

    @model_validator(mode="after")
    def _check_sources(self) -> "Config":
        """The keys that say where states come from must agree."""
        env, simulators = self.env, self.simulators
        spaces = sum(space is not None for space in (env.observation_space, env.action_space))
        if env.id is not None and spaces:
            raise ValueError("env.id has spaces of its own. Leave out env.observation_space and env.action_space")
        if env.id is None and simulators.launcher != "none":
            other = ", unless simulators.launcher is none" if spaces else ""
            raise ValueError(f"env.id is required, as in env.id=CartPole-v1{other}")
        if env.id is None and spaces < 2:
            raise ValueError("without env.id, both env.observation_space and env.action_space are required")
        if env.id is None and (env.kwargs or env.wrappers or env.atari.model_dump() != AtariConfig().model_dump()):
            raise ValueError("env.kwargs, env.wrappers and env.atari need env.id: outside simulators build their own")
        if self.eval is not None and self.eval.env.get("id", env.id) is None:
            raise ValueError("eval needs an environment of its own. Set eval.env.id")
        if simulators.launcher == "none" and simulators.listen is None:
            raise ValueError(
                "simulators.launcher is none, so simulators.listen is required, as in tcp://127.0.0.1:5555"
            )
        if self.run.deterministic and simulators.launcher == "ray":
            raise ValueError("run.deterministic cannot be kept with simulators.launcher=ray, whose nodes come and go")
        if self.run.deterministic and simulators.listen:
            raise ValueError(
                "run.deterministic cannot be kept with outside simulators, which come and go as they like. "
                "Leave out either it or simulators.listen"
            )
        return self

    @model_validator(mode="after")
    def _check_reach(self) -> "Config":
        """The keys that say who can reach the master must agree."""
        simulators = self.simulators
        is_guarded = simulators.keys is not None or simulators.launcher == "ray"  # That makes keys of its own.
        if simulators.listen and not (is_guarded or simulators.insecure or is_private(simulators.listen)):
            raise ValueError(
                f"simulators.listen is {simulators.listen}, so anyone who can reach this machine could feed the run. "
                "Set simulators.keys to a folder from `simmaster keygen`, or use 127.0.0.1, "
                "or on a network that you trust set simulators.insecure=true"
            )
        if simulators.ray_address is not None and simulators.launcher != "ray":
            raise ValueError("simulators.ray_address needs simulators.launcher=ray")
        if simulators.launcher == "ray" and simulators.processes == 0:
            raise ValueError("simulators.processes is 0, which keeps the environments in this process and not on Ray")
        return self
