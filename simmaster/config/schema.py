"""Every config key, with its type, default and meaning.

Some defaults depend on the environment; `simmaster.config.defaults` fills those in.
"""

import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator

from simmaster.config.values import (
    OR_NULL,
    Auto,
    Count,
    Fraction,
    Kwargs,
    NameOrCallable,
    Natural,
    NonNegative,
    Positive,
    Real,
    Schedule,
    Text,
    auto_or,
    one_of,
)
from simmaster.errors import brief, suggest


class Section(BaseModel):
    """A group of keys. Unknown keys are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _allow_empty(cls, given: Any) -> Any:
        """A heading with every key under it commented out reads as null; it means the defaults."""
        if not isinstance(given, dict):
            return {} if given is None else given
        headings = {name for name, field in cls.model_fields.items() if field.default == {}}
        return {key: value for key, value in given.items() if value is not None or key not in headings}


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


class EnvConfig(Section):
    """What is simulated."""

    id: NameOrCallable
    """A Gymnasium id, or a reference to a callable that returns an environment."""
    kwargs: Kwargs = {}
    """Arguments for the environment."""
    count: Count = 32
    """Environments, over all simulators."""
    atari: AtariConfig = AtariConfig()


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


class PolicyConfig(Section):
    """The network."""

    network: Annotated[str, one_of("auto", "mlp", "quick_cnn", "nature_cnn")] = "auto"
    """`auto` is `nature_cnn` for images of 64 pixels a side or more, `quick_cnn` from 16, and otherwise `mlp`."""
    network_kwargs: Kwargs = {}
    """`mlp` takes `hidden` (default [64, 64]) and `activation` (tanh or relu); the CNNs take `features`."""
    normalize_observations: Annotated[bool | Auto, auto_or(bool)] = "auto"
    """Standardise each number by its running mean and variance. `auto` does, except under `nature_cnn`."""
    image_layout: Annotated[str, one_of("auto", "channels_first", "channels_last")] = "auto"
    """`auto` takes the shorter of an image's first and last axes for its channels."""


class PPOConfig(Section):
    """Proximal policy optimisation."""

    name: Annotated[Literal["ppo"], one_of("ppo")] = "ppo"
    lr: Schedule = 5e-4
    """Adam's rate: a number, or [[step, value], ...] with straight lines between the points."""
    gamma: Fraction = 0.99
    """The discount."""
    gae_lambda: Fraction = 0.95
    """0 trusts the value function fully, 1 not at all."""
    segment_steps: Count = 32
    """Consecutive steps of one client that are learned from together."""
    batch_size: Annotated[int | Auto, auto_or(Count)] = "auto"
    """Rows for each update. `auto` is `env.count` × `segment_steps`."""
    minibatch_size: Count = 256
    """Rows for each gradient step."""
    epochs: Count = 3
    """Passes over each batch."""
    max_lag: Natural = 1
    """Complete batches that may wait to be learned while acting goes on. 0 takes turns with the learner."""
    clip: Positive = 0.2
    """The probability ratio gains nothing beyond 1 ± this."""
    entropy_coef: NonNegative = 0.01
    """The weight of the entropy bonus."""
    value_coef: NonNegative = 0.5
    """The weight of the value's squared error."""
    max_grad_norm: Positive = 0.5
    """The whole gradient is scaled down to this norm."""
    normalize_returns: bool = True
    """Learn values in units of the returns' running deviation. Off by default when rewards are clipped."""


def _device(value: Any) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d?))?", name := str(value).lower()):
        raise ValueError(f"cannot be {brief(value)}. {suggest(name, ['auto', 'cpu', 'cuda', 'cuda:1'])}")
    return name


class RunConfig(Section):
    """Where a run lives and when it stops. The first rule to be met stops it."""

    dir: Annotated[Text | None, OR_NULL] = None
    """The run folder. By default `runs/<config name>-<time>`."""
    seed: Natural = 0
    """Seeds the environments, the first weights and the sampling."""
    steps: Count = 1_000_000
    """Stop after this many agent steps."""
    seconds: Annotated[Positive | None, OR_NULL] = None
    """Stop after training for this long. Start-up is not counted."""
    stop_at_return: Annotated[Real | None, OR_NULL] = None
    """Stop once the mean over a full window of episodes reaches this."""
    return_window: Count = 100
    """Episodes in `return_mean`."""
    device: Annotated[str, BeforeValidator(_device)] = "auto"
    """`cpu`, `cuda` or `cuda:N`, for both predictor and learner. `auto` is CUDA when present."""
    checkpoint_seconds: Positive = 60.0
    """The time between checkpoints."""


class Config(Section):
    """A whole experiment."""

    env: EnvConfig
    simulators: SimulatorsConfig = SimulatorsConfig()
    policy: PolicyConfig = PolicyConfig()
    algorithm: PPOConfig = PPOConfig()
    run: RunConfig = RunConfig()
