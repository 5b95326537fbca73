"""`Config` and its sections (`env:`, `policy:`, `run:` and so on): all keys except those under `algorithm:`.

Some defaults depend on the environment: see `ATARI_PRESET` and `Needs.presets`. The docstrings here and in
`algorithms` are Markdown: `make docs` writes the config reference and the JSON Schema from them.
"""

import re
from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from simmaster.config.addresses import Address, is_private
from simmaster.config.algorithms import AnyAlgorithm, PPOConfig, needs_of, needs_of_saved
from simmaster.config.needs import Feature, Needs
from simmaster.config.section import Section, key_of, with_other_defaults
from simmaster.config.values import (
    AS_LIST,
    OR_NULL,
    Auto,
    Count,
    Fraction,
    Kwargs,
    NameOrCallable,
    Natural,
    Params,
    Patterns,
    Positive,
    Real,
    Text,
    auto_or,
    is_reference,
    one_of,
    shipped_or_reference,
)
from simmaster.errors import ConfigError, brief, did_you_mean, name_of, suggest

MAX_CLIENTS = 1 << 16
"""The most clients that one master serves."""
MAX_INFO_NAMES = 64
DEFAULT_POLICY = "default"
"""The name of a run's only policy, unless `policies:` gives another."""
ATARI_PRESET = {"clip_rewards": True, "life_loss": True}
"""The usual training aids, which are on for Atari games unless the user has chosen."""


class AtariConfig(Section):
    """Preprocessing for ale-py's games."""

    size: Count = 84
    """Frames are grey, and this many pixels square."""
    stack: Count = 4
    """Frames in one observation."""
    frame_skip: Count = 4
    """Emulator frames for each step. The last two are max-pooled."""
    noop_max: Natural = 30
    """A game starts with up to this many idle frames, and then FIRE."""
    sticky_actions: Annotated[Fraction | None, OR_NULL] = None
    """The chance that a frame repeats the previous action. By default the id's own: 0.25 for v5, 0 for v4."""
    clip_rewards: bool = False
    """Learn from each reward's sign, on any environment. Reported scores are never clipped."""
    life_loss: bool = False
    """Learn as if a fall in `info["lives"]` ended the episode, on any environment. The game goes on."""


class CallConfig(Section):
    """A wrapper or a callback. With no arguments, its `id` alone will do."""

    id: NameOrCallable
    """A reference to the class or function."""
    kwargs: Kwargs = {}
    """Its arguments, beside those that it is always given."""

    @model_validator(mode="before")
    @classmethod
    def _allow_bare_id(cls, given: Any) -> Any:
        return {"id": given} if isinstance(given, str) or callable(given) else given


class EnvConfig(Section):
    """What is simulated."""

    id: NameOrCallable | None = None
    """[An id, a reference or a callable](environments.md#naming-it)."""
    kwargs: Kwargs = {}
    """Its constructor's arguments. Atari games take `full_action_space`, `max_num_frames_per_episode`, `mode` and
    `difficulty`."""
    wrappers: Annotated[list[CallConfig], AS_LIST] = []
    """[Wrappers](environments.md#wrappers), innermost first. Each has an `id`, which is a reference, and `kwargs`."""
    count: Annotated[Count, Field(le=MAX_CLIENTS)] = 32
    """The number of environments, over all simulators. The default is 4 for `sac` and 8 for `dqn`."""
    tensor: Annotated[bool | Auto, auto_or(bool)] = "auto"
    """Whether it is [a tensor environment](tensor-environments.md), which simulates all the copies in this process.
    `auto` goes by its class or registration, so a factory function needs `true`."""
    action_bound: Annotated[Positive | None, OR_NULL] = None
    """A tensor environment's unbounded actions are given the bounds ± this. Off-policy, the default is 1."""
    atari: AtariConfig = AtariConfig()
    params: Params = {}
    """Plain data for each `reset(options=)`, until [a callback](extending.md#callbacks) changes it."""
    info_keys: Annotated[list[Text], AS_LIST, Field(max_length=MAX_INFO_NAMES)] = []
    """Numeric entries of each step's info, for [a loss](extending.md#the-batch) or a hook."""
    observation_space: dict[str, Any] | None = None
    """With `action_space`, it stands in for `id` when all are [outside simulators](config.md#outside-simulators)."""
    action_space: dict[str, Any] | None = None
    """As in `{type: discrete, n: 2}`."""

    @property
    def name(self) -> str:
        return "outside simulators" if self.id is None else name_of(self.id)


def _address(value: Any) -> str | None:
    return None if value is None else Address.parse(value, any_port=True).pair[0]


class SimulatorsConfig(Section):
    """The processes that step the environments."""

    processes: Annotated[int | Auto, auto_or(Natural)] = "auto"
    """`auto` [follows from the time that a step takes](environments.md#processes), and from whether it computes or
    waits. 0 steps the environments on the caller's thread, for a debugger, with no time limits or restarts."""
    groups: Annotated[int | Auto, auto_or(Count)] = "auto"
    """Groups of environments, in all. One steps while another waits for actions. `auto` is [usually two a
    process](environments.md#processes), and more if a group's observations would not fit in a message."""
    timeout_seconds: Positive = 60.0
    """The limit on one environment's step or reset. Past it, its simulator is restarted."""
    startup_seconds: Positive = 300.0
    """The limit on starting a simulator and building its environments, and on a vector environment's first reset."""
    max_restarts: Annotated[int | Auto, auto_or(Natural)] = "auto"
    """[Restarts](reliability.md#a-simulator-fails) of one simulator in a row. One more failure ends the run. `auto` is
    3, but a simulator that has worked and cannot start again is tried for ten minutes."""
    launcher: Annotated[str, one_of("local", "ray", "none")] = "local"
    """`ray` places them [on Ray](scaling.md#ray). `none` starts none, and waits for others at `listen`."""
    ray_address: Annotated[Text | None, OR_NULL] = None
    """`auto` or `HOST:PORT`. By default, the Ray that this process has joined, or else a new one on this machine."""
    listen: Annotated[str | None, BeforeValidator(_address), OR_NULL] = None
    """`tcp://HOST:PORT`, for outside simulators and [remote hosts](scaling.md). `*` is every interface. PULL binds
    `PORT` and ROUTER binds `PORT` + 1, and 0 takes any free pair. Stay below 32768: any outgoing connection may take a
    higher port."""
    keys: Annotated[Text | None, OR_NULL] = None
    """A folder of [keys](scaling.md#keys), for `listen`. Only the clients that it allows can connect."""
    insecure: bool = False
    """Allows `listen` beyond loopback without `keys`, where anyone who can reach the ports can feed the run."""


_NETWORKS = ("auto", "mlp", "quick_cnn", "nature_cnn", "impala_resnet")


_DISTRIBUTIONS = ("auto", "gaussian", "squashed_gaussian", "beta", "deterministic")
_UNUSED_BY_KIND = {
    "actor_critic": ("critics",),
    "actor_and_q": ("class_", "share_network", "recurrent"),
    "q_network": ("class_", "share_network", "critics", "critic_only"),
}
POLICY_CODE_KEYS = {"class": "kwargs", "network": "network_kwargs", "distribution": "distribution_kwargs"}
"""The keys of `policy:` that may name the user's code, each with the key that holds its arguments."""
STARTING_KEYS = ("load", "load_name", "load_strict", "freeze")
"""The keys of `policy:` that say how a run starts and what it trains, and not what the policy computes."""


class CriticsConfig(Section):
    """The Q-functions of [an actor with critics](off-policy.md#sac). `algorithm.variant` changes the defaults."""

    count: Annotated[Count, Field(le=64)] = 2
    """How many there are. The lowest of their values is used."""
    hidden: Annotated[list[Count], Field(min_length=1, max_length=256)] = [256, 256]
    """The widths of each one's layers."""
    normalization: Annotated[str, one_of("none", "layer", "batch")] = "none"
    """`layer` puts layer norm before each ReLU. `batch` is XQC's normalised trunk: batch norm there and on the input,
    and each unit's weights kept at length 1."""
    atoms: Count = 1
    """With more than 1, each critic gives a categorical distribution over this many returns."""


class PolicyConfig(Section):
    """The policy's network, its inputs, its actions and its first weights."""

    kind: Annotated[str, one_of("auto", "actor_critic", "actor_and_q", "q_network")] = "auto"
    """What the built-in policy computes. It follows from the algorithm: `actor_critic` is an actor and a value,
    `actor_and_q` is SAC's actor and Q-functions, and `q_network` is DQN's."""
    class_: Annotated[NameOrCallable | None, OR_NULL] = Field(default=None, alias="class")
    """A reference to [a whole policy of your own](own-policy.md#a-whole-policy), a subclass of `simmaster.Policy`."""
    kwargs: Kwargs = {}
    """Arguments for that class's `setup`."""
    network: Annotated[str | Callable[..., Any], shipped_or_reference(*_NETWORKS)] = "auto"
    """[A shipped network or a reference](policies.md#networks). `auto` takes `nature_cnn` for images from 64 pixels a
    side, `quick_cnn` from 16, and otherwise `mlp`."""
    network_kwargs: Kwargs = {}
    """[A shipped network's](policies.md#networks) `hidden`, `critic_hidden`, `activation`, `layer_norm`,
    `features` and `cnn_activation`, or the arguments of your own."""
    share_network: Annotated[bool | Auto, auto_or(bool)] = "auto"
    """Whether the actor and the critic share one network. With `auto` they do, unless it is `mlp` or `critic_only` is
    set."""
    distribution: Annotated[str | Callable[..., Any], shipped_or_reference(*_DISTRIBUTIONS)] = "auto"
    """[The distribution of `Box` actions](policies.md#distributions): `gaussian`, which `auto` means,
    `squashed_gaussian`, `beta` or a reference. Off-policy, `auto` is squashed, and there is also `deterministic`."""
    distribution_kwargs: Kwargs = {}
    """Arguments for the `setup` of a distribution of your own."""
    log_std_init: Annotated[Real, Field(ge=-20, le=5)] = 0.0
    """The logarithm of a Gaussian's first standard deviation, in units where −1 to 1 spans an action's bounds."""
    critics: Annotated[CriticsConfig | None, OR_NULL] = None
    recurrent: Annotated[str, one_of("none", "gru", "lstm")] = "none"
    """[A recurrent layer](policies.md#recurrence) after the network."""
    recurrent_size: Count = 64
    """The recurrent layer's number of units."""
    normalize_observations: Annotated[bool | Auto, auto_or(bool)] = "auto"
    """Standardise each number of a `Box` by running statistics. `auto` does, except for [photos under large networks or
    your own](policies.md#what-the-network-sees). With `false`, your own network gets every number unchanged."""
    observation_clip_range: Positive = 10.0
    """A standardised number, other than a pixel, is clipped to ± this."""
    critic_only: Annotated[list[str | int], AS_LIST] = []
    """Keys of a Dict observation that [only the value sees](extending.md#ports-licences-and-privileged-state)."""
    image_layout: Annotated[str, one_of("auto", "channels_first", "channels_last")] = "auto"
    """`auto` takes the shorter of an image's first and last axes for its channels, and shows its guess. A stack's axis
    may come before or after the height and width."""
    encoding_version: Annotated[Count, Field(le=2)] = 2
    """The rules by which spaces become the network's inputs and actions. Leave it out: weights that are resumed or
    loaded bring [the rules that they were trained under](run-folder.md#format-1)."""
    load: Annotated[Text | None, OR_NULL] = None
    """A run folder, a checkpoint, a file from `policy.save` or a plain safetensors file, whose weights [a new run
    starts from](weights.md#starting-from-weights)."""
    load_name: Annotated[Text | None, OR_NULL] = None
    """Which of that run's policies. By default its only one, or the one with this policy's name."""
    load_strict: bool = True
    """With `false`, `load` takes the tensors that fit and lists the others, and the spaces may differ."""
    freeze: Patterns = []
    """Patterns of [the parameters that are not trained](weights.md#freezing), such as `actor.encoder`."""

    @property
    def code(self) -> dict[str, str | Callable[..., Any]]:
        """The user's code that these settings name, by key."""
        named = {"network": self.network, "distribution": self.distribution}
        return ({"class": self.class_} if self.class_ else {}) | {k: v for k, v in named.items() if is_reference(v)}

    def chosen(self, *keys: str) -> list[str]:
        """Return those of the keys whose values are not the defaults."""
        return [key for key in keys if getattr(self, key) != PolicyConfig.model_fields[key].default]

    def check_consistent(self) -> None:
        """Raise a `ConfigError` for a key that another makes meaningless. Any shared keys must be merged in first."""
        built_in = "network", "network_kwargs", "share_network", "recurrent", "recurrent_size", "critic_only"
        if self.class_ is not None and (unused := self.chosen(*built_in)):
            problem = f"{unused[0]} is for the built-in policy, which `class` replaces. Its arguments go in `kwargs`"
        elif unused := self.chosen(*_UNUSED_BY_KIND.get(self.kind, ())):
            key = key_of(PolicyConfig, unused[0])
            problem = f"{key} has no meaning for the policy that this algorithm trains, whose kind is {self.kind}"
        elif self.share_network is True and self.critic_only:
            problem = "share_network cannot be true with critic_only, which the actor must not see"
        elif self.distribution == "beta" and self.log_std_init:
            problem = "log_std_init is for a Gaussian, but the distribution is beta"
        elif self.distribution_kwargs and not is_reference(self.distribution):
            problem = "distribution_kwargs is for a distribution of your own"
        elif self.class_ is None and self.kwargs:
            problem = "kwargs is for `class`, which is not set. A network's arguments go in network_kwargs"
        elif self.load is None and self.load_name is not None:
            problem = "load_name is set, but no `load` says which run has that policy"
        else:
            return
        raise ConfigError(f"policy.{problem}.")


class DemonstrationsConfig(Section):
    """With this section, a new run [clones the behaviour in a dataset](weights.md#demonstrations) before RL begins."""

    dataset: Text
    """The id of a local Minari dataset, or its folder. Nothing is downloaded."""
    clone_epochs: Annotated[int | Auto, auto_or(Natural)] = "auto"
    """Passes over the dataset. `auto` is 10 with images, and otherwise from 5 to 200, for 10,000 gradient steps. With
    0, the dataset only fills a replay buffer."""
    clone_lr: Annotated[Positive | None, OR_NULL] = None
    """Adam's first learning rate while cloning, which falls to 0. By default 3e-3, or 5e-4 with images."""


class SelfPlayConfig(Section):
    """Games against the policy's own past."""

    pool: Count = 10
    """Snapshots to draw an opponent from. A new one replaces the oldest."""
    every_steps: Count = 20_000
    """The run's steps between snapshots."""
    latest: Fraction = 0.5
    """The chance that the opponent is the policy as it is now, whose steps are then learned from too."""
    teams: Patterns = []
    """A pattern for each set of agents that play together. Any other agent plays for itself."""


def _true_as_defaults(value: Any) -> Any:
    if isinstance(value, bool):
        return {} if value else None
    return value


class NamedPolicyConfig(PolicyConfig):
    """For [several agents](multi-agent.md), by policy name (letters, digits, `_` and `-`).

    An entry has these keys, and any of `policy:`, which replace the shared ones.
    """

    agents: Patterns = []
    """A pattern of the agents that it plays, or a list: `*` is any text, `?` any character and `[01]` one of those.
    Quote one that starts with `*` or `[`. If no entry has any, agents with equal spaces share a policy."""
    train: bool = True
    """Whether the policy learns. If not, its weights and statistics never change."""
    algorithm: dict[str, Any] = {}
    """Changes to `algorithm`. With another `name`, it takes only those shared keys that it has."""
    self_play: Annotated[SelfPlayConfig | None, BeforeValidator(_true_as_defaults), OR_NULL] = None
    """[Games against its own past](multi-agent.md#self-play): true, or the keys below."""


class MasterConfig(Section):
    """Your [subclass of `TrainingMaster`](subclassing.md#changing-the-trainer)."""

    class_: NameOrCallable = Field(alias="class")
    """A reference to it."""
    kwargs: Kwargs = {}
    """Arguments for its constructor."""


def _score_name(value: Any) -> str:
    if (name := str(value).removeprefix("eval/")) != "return_mean" and not re.fullmatch(r"info/.+", name):
        raise ValueError(f"cannot be {brief(value)}. Write return_mean, or info/<name> as in info/success")
    return name


class EvalConfig(Section):
    """With this section, even as `eval: {}`, a run is [evaluated as it
    trains](extending.md#evaluation-while-training)."""

    every_steps: Annotated[int | Auto, auto_or(Count)] = "auto"
    """The steps between evaluations. There is one more at the end. `auto` is a tenth of `run.steps`, but at least 1,000
    and at most 100,000."""
    episodes: Count = 10
    """Whole games in each evaluation."""
    greedy: bool = False
    """Take the likeliest action, not a sample. It is true by default for off-policy algorithms."""
    max_steps: Annotated[Count | None, OR_NULL] = 100_000
    """An episode that lasts this long is scored as it stands, and is its environment's last. `null` sets no limit."""
    env: dict[str, Any] = {}
    """Changes to `env`. `kwargs` and `params` merge with the run's, unless `id` changes; `params: null` gives none.
    `count` is `episodes` by default, up to 16."""
    random: Patterns = []
    """Patterns of [agents](multi-agent.md) that take random legal actions, in place of their policy's."""
    best_by: Annotated[str, BeforeValidator(_score_name)] = "return_mean"
    """The score whose highest value chooses the best checkpoint: `return_mean`, or `info/<name>` for the mean of a
    number in the episodes' last infos."""
    video: bool = False
    """Record each evaluation's first episode, up to 1,000 steps of it, in `videos/` and for `report.html`."""

    def interval(self, budget: int) -> int:
        """Return the steps between evaluations in a run of `budget` steps."""
        return min(max(budget // 10, 1000), 100_000) if self.every_steps == "auto" else self.every_steps


def _device(value: Any) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d?))?", name := str(value).lower()):
        raise ValueError(f"cannot be {brief(value)}. {suggest(name, ['auto', 'cpu', 'cuda', 'cuda:1'])}")
    return name


Device = Annotated[str, BeforeValidator(_device)]


class RunConfig(Section):
    """Where a run lives and when it stops. The first rule to be met stops it."""

    dir: Annotated[Text | None, OR_NULL] = None
    """The [run folder](run-folder.md), by default `runs/<config name>-<time>`. If it holds a run, that is
    [resumed](reliability.md#resuming)."""
    seed: Natural = 0
    """Seeds the environments, the first weights and the sampling."""
    steps: Natural = 1_000_000
    """Stop after this many agent steps, those before a resume included. With `demonstrations`, 0 only clones them."""
    seconds: Annotated[Positive | None, OR_NULL] = None
    """Stop after training for this long. Neither start-up nor the time before a resume is counted."""
    stop_at_return: Annotated[Real | None, OR_NULL] = None
    """Stop once the mean over a full window of episodes reaches this."""
    return_window: Count = 100
    """Episodes in `return_mean`."""
    device: Device = "auto"
    """`cpu`, `cuda` or `cuda:N`, for both predictor and learner. `auto` is [a GPU that
    works](gpu.md#choosing-the-device), except for small MLPs. [Several ranks](scaling.md#several-learners) take the
    GPUs in turn."""
    cores: Annotated[int | Auto, auto_or(Count)] = "auto"
    """Keep the run and its simulators to this many cores, which are those that fewest other such runs have. `auto` is
    all of them or, in [a sweep](sweeps.md), an equal share."""
    precision: Annotated[str, one_of("auto", "fp32", "bf16")] = "auto"
    """The network's number format. `auto` is [`bf16`](performance.md#precision) for `impala_resnet`, and on a GPU for
    any shipped CNN, if the device has instructions for it."""
    compile: Annotated[bool | Auto, auto_or(bool)] = "auto"
    """Use [fused kernels and compiled graphs](performance.md#compilation) on the CPU, where they pay, and
    [CUDA graphs](gpu.md#cuda-graphs) for learning on a GPU. `auto` trains with plain torch until they are ready, `true`
    waits for the CPU's, and `false` uses none."""
    deterministic: bool = False
    """The same seed gives [the same weights](reliability.md#repeatable-runs), to the bit, even across resumes."""
    checkpoint_seconds: Positive = 60.0
    """The time between checkpoints."""
    keep_every_steps: Annotated[Count | None, OR_NULL] = None
    """Write a checkpoint that is never deleted, soon after each multiple of this."""
    callbacks: Annotated[list[CallConfig], AS_LIST] = []
    """References to [callbacks](extending.md#callbacks), each with any `kwargs`, as wrappers have."""


class Config(Section):
    """A whole experiment."""

    env: EnvConfig
    simulators: SimulatorsConfig = SimulatorsConfig()
    policy: PolicyConfig = PolicyConfig()
    policies: dict[str, NamedPolicyConfig] = {}
    algorithm: AnyAlgorithm = PPOConfig()
    demonstrations: Annotated[DemonstrationsConfig | None, OR_NULL] = None
    master: Annotated[MasterConfig | None, OR_NULL] = None
    eval: Annotated[EvalConfig | None, OR_NULL] = None
    run: RunConfig = RunConfig()

    @property
    def needs(self) -> Needs[Any]:
        return needs_of(self.algorithm)

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        for check in (_check_algorithm, _check_policies, _check_sources, _check_reach):
            check(self)
        return self

    @model_validator(mode="after")
    def _follow_the_algorithm(self) -> Self:
        """Give other sections the algorithm's defaults, for the keys that the user has not set."""
        if self.needs.environments is not None:
            vars(self)["env"] = with_other_defaults(self.env, {"count": self.needs.environments})
        if self.eval is not None and self.needs.is_scored_greedily:
            vars(self)["eval"] = with_other_defaults(self.eval, {"greedy": True})
        return self


def _check_algorithm(config: Config) -> None:
    if not config.run.steps and config.demonstrations is None:
        raise ValueError("run.steps must be at least 1, unless there are demonstrations to clone")
    used: dict[Feature, object] = {
        "policies": config.policies,
        "master": config.master,
        "policy.class": config.policy.class_,
        "demonstrations": config.demonstrations,
        "run.deterministic": config.run.deterministic,
        "run.precision=bf16": config.run.precision == "bf16",
        "simulators that are programs of your own": config.env.id is None,
    }
    named = [needs_of_saved(entry.algorithm) for entry in config.policies.values() if "name" in entry.algorithm]
    for needs in (config.needs, *named):
        for feature in filter(used.get, used):
            needs.check_supports(feature)


def _check_policies(config: Config) -> None:
    for name, entry in config.policies.items():
        if not re.fullmatch(r"[\w-]{1,64}", name):
            raise ValueError(f"policies: {brief(name)} cannot be a name. Use up to 64 letters, digits, _ and -")
        if not entry.agents and any(other.agents for other in config.policies.values()):
            hint = did_you_mean(name, [key for key, other in config.policies.items() if other.agents])
            raise ValueError(f"policies.{name}.agents is required. {hint}".strip())
        if entry.self_play is not None and not entry.train:
            raise ValueError(f"policies.{name}.self_play needs train: true, since a frozen policy has no past")


def _check_sources(config: Config) -> None:
    """Raise a `ValueError` if the keys that choose the environment and its simulators are missing or conflict."""
    env, simulators = config.env, config.simulators
    spaces = sum(space is not None for space in (env.observation_space, env.action_space))
    if env.id is not None and spaces:
        raise ValueError("env.id has spaces of its own. Leave out env.observation_space and env.action_space")
    if env.id is None and simulators.launcher != "none":
        other = ", unless simulators.launcher is none" if spaces else ""
        raise ValueError(f"env.id is required, as in env.id=CartPole-v1{other}")
    if env.id is None and spaces < 2:
        raise ValueError("without env.id, both env.observation_space and env.action_space are required")
    if env.id is None and (env.kwargs or env.wrappers or dict(env.atari) != dict(type(env.atari)())):
        raise ValueError("env.kwargs, env.wrappers and env.atari need env.id: outside simulators build their own")
    if config.eval is not None and config.eval.env.get("id", env.id) is None:
        raise ValueError("eval needs an environment of its own. Set eval.env.id")
    if simulators.launcher == "none" and simulators.listen is None:
        raise ValueError("simulators.launcher is none, so simulators.listen is required, as in tcp://127.0.0.1:5555")
    if config.run.deterministic and simulators.launcher == "ray":
        raise ValueError("run.deterministic cannot be kept with simulators.launcher=ray, whose nodes come and go")
    if config.run.deterministic and simulators.listen:
        raise ValueError(
            "run.deterministic cannot be kept with outside simulators, which come and go as they like. "
            "Leave out either it or simulators.listen"
        )


def _check_reach(config: Config) -> None:
    """Raise a `ValueError` if the master would listen unprotected on a network, or if the Ray keys conflict."""
    simulators = config.simulators
    is_guarded = simulators.keys is not None or simulators.launcher == "ray"  # Ray makes keys of its own.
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
