"""`Trainers`: running each of the service's jobs as one PPO update, with the same `Learner` as `simmaster train`."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray

from simmaster.algorithms.ppo import PPO
from simmaster.config.algorithms import needs_of
from simmaster.errors import ConfigError, RunError, brief
from simmaster.kernels.loading import Kernels
from simmaster.learn.learner import Learner
from simmaster.learn.threads import repeatable_on_gpu, torch_for_run
from simmaster.policy.actions import is_continuous
from simmaster.policy.choices import resolve_policy, sees_images
from simmaster.policy.devices import choose_device, device_for
from simmaster.policy.factory import build_policy, build_shapes_only
from simmaster.policy.policy import Policy
from simmaster.policy.tensors import Tensors, to_device, to_numpy
from simmaster.policy.weights import check_weights, get_weights
from simmaster.segments import Segments
from simmaster.service.columns import Columns, read_columns
from simmaster.service.protocol import BadJob, as_name
from simmaster.service.settings import JobConfig, read_settings
from simmaster.service.store import TrainerStore
from simmaster.spaces.description import SpaceError, Spaces
from simmaster.spaces.layout import Arrays
from simmaster.spaces.leaves import choices, leaves
from simmaster.spaces.masks import MASK_KEY
from simmaster.wire.codec import dumps

_INFO = ("policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction", "explained_variance")
_MOST_POLICIES = 8
_FACTS = "facts"


class _Trainer(NamedTuple):
    """The optimiser and random state that persist between the jobs with one `uid`."""

    network: str
    """A digest of the spaces, the policy's settings and the optimiser. Its state means nothing to another."""
    rng: np.random.Generator
    state: Tensors
    """The learner's state, which is empty before the first job."""

    def to_bytes(self) -> bytes:
        facts = json.dumps([self.network, self.rng.bit_generator.state]).encode()
        return safetensors.torch.save(self.state | {_FACTS: torch.frombuffer(bytearray(facts), dtype=torch.uint8)})

    @classmethod
    def from_bytes(cls, data: bytes) -> "_Trainer":
        state, rng = safetensors.torch.load(data), np.random.default_rng()
        network, rng.bit_generator.state = json.loads(state.pop(_FACTS).numpy().tobytes())
        return cls(network, rng, state)


class Trainers:
    """Runs PPO jobs, and stores a separate optimiser state for each (worker_id, uid) between them."""

    def __init__(self, store: TrainerStore) -> None:
        self._store = store
        self._policies: dict[str, Policy] = {}  # By network, to save building one for each job. The latest is last.
        self._kernels = Kernels()

    def run(self, worker_id: str, job: object, before_step: Callable[[], None] = lambda: None) -> dict[str, Any]:
        """Run one PPO update, and return {"info": losses, "weights": new weights}. A failure changes no state.

        `before_step` is called between gradient steps, and may raise to abandon the job.
        """
        if not isinstance(job, Mapping):
            raise BadJob(f"the job is {brief(job)}, not a map.")
        name = repr((worker_id, as_name(job.get("uid"), "uid")))
        settings, spaces = read_settings(job.get("config"))
        columns = read_columns(job.get("rollouts"), spaces)
        saved = self._store.take(name)
        try:
            network, policy = self._policy_for(settings, spaces, job.get("weights"))
            trainer = _Trainer.from_bytes(saved) if saved else None
            if trainer is None or trainer.network != network:
                trainer = _Trainer(network, np.random.default_rng(settings.seed), {})
            kernels = self._kernels if settings.compile else None
            with _repeatably(device := _device(settings, policy), settings):
                learner = _learner(trainer, policy.to(device), settings, job.get("weights"), kernels)
                if kernels:  # A job's result must not depend on how soon they are compiled.
                    kernels.wait(before_step)
                metrics = learner.update(_as_segments(columns, policy), before_step)
            weights = get_weights(policy)
            if not all(np.isfinite(array).all() for array in weights.values()):
                raise BadJob("the new weights are not finite. Lower config.lr.")
            saved = trainer._replace(state=learner.state_dict()).to_bytes()
        except (ConfigError, RunError, SpaceError) as error:
            raise BadJob(str(error)) from None
        finally:
            if saved:
                self._store.put(name, saved)
        return {"info": {name: metrics[name] for name in _INFO}, "weights": weights}

    def close(self) -> None:
        self._kernels.close()

    def _policy_for(self, settings: JobConfig, spaces: Spaces, weights: object) -> tuple[str, Policy]:
        """Return a hash of the job's architecture, and a cached or new policy of it. `weights` are not loaded."""
        resolved = resolve_policy(settings.policy, spaces.observation)
        network = hashlib.sha256(dumps([spaces.describe(), resolved.model_dump_json(), settings.optimizer])).hexdigest()
        if (policy := self._policies.pop(network, None)) is None:
            _checked_weights(weights, build_shapes_only(spaces, resolved))  # First, since the network may be huge.
            policy = build_policy(spaces, resolved)
        self._policies = dict([*self._policies.items(), (network, policy)][-_MOST_POLICIES:])
        return network, policy


def _device(settings: JobConfig, policy: Policy) -> torch.device:
    """Return the device that the job names. `auto` chooses as for a run, so a small MLP stays on the CPU."""
    if settings.device == "auto":
        return device_for("auto", [(policy.settings, policy.spaces)])
    return choose_device(settings.device, "config.device")


@contextmanager
def _repeatably(device: torch.device, settings: JobConfig) -> Iterator[None]:
    """Make torch deterministic for the block: seeded, with the job's thread count and deterministic GPU kernels."""
    with ExitStack() as restore:
        if device.type == "cuda":
            restore.enter_context(repeatable_on_gpu())
            restore.enter_context(torch.cuda.device(device))
        restore.enter_context(torch_for_run(settings.seed))
        torch.set_num_threads(settings.threads)
        yield


def _as_segments(columns: Columns, policy: Policy) -> Segments:
    """Turn a job's columns into one long segment. Where its steps are not consecutive, an episode is truncated."""
    value, terminated, cut = columns["vf_preds"], columns["terminateds"], columns["truncateds"].copy()
    cut[-1] = True
    if "eps_id" in columns:
        cut[:-1] |= np.diff(columns["eps_id"]) != 0
    cut &= ~terminated
    next_value = np.where(cut, value, np.roll(value, -1))  # With no `new_obs`, a step's own value is the best guess.
    if "new_obs" in columns and cut.any():
        next_value[cut] = _values(policy, {path: array[cut] for path, array in columns["new_obs"].items()})
    action = {}
    for leaf in leaves(policy.spaces.action):
        given, found = columns["actions"][leaf.path], choices(leaf.space)
        action[leaf.path] = given.reshape(len(given), -1) if found is None else given.astype(np.int64) - found.start
    return Segments(
        observation={path: array[:, None] for path, array in columns["obs"].items()},
        action={path: array[:, None] for path, array in action.items()},
        action_mask=columns[MASK_KEY][:, None] if MASK_KEY in columns else None,
        info={},
        first=np.roll(terminated | cut, 1)[:, None],
        reward=columns["rewards"][:, None],
        terminated=terminated[:, None],
        truncated=cut[:, None],
        log_prob=columns["action_logp"][:, None],
        value=value[:, None],
        next_value=next_value[:, None],
        version=np.zeros((len(value), 1), np.int64),
        valid=np.ones((len(value), 1), bool),
        state=np.zeros((1, 0), np.float32),
    )


def _learner(
    trainer: _Trainer, policy: Policy, settings: JobConfig, weights: object, kernels: Kernels | None
) -> Learner:
    images, continuous = sees_images(policy.spaces.observation, policy.settings), is_continuous(policy.spaces.action)
    algorithm = PPO(needs_of(settings).with_presets(images=images, continuous=continuous))
    learner = Learner(policy, algorithm, trainer.rng, kernels)
    if trainer.state:
        learner.load_state_dict(trainer.state)
    policy.load_state_dict(_checked_weights(weights, policy))
    return learner


def _checked_weights(weights: object, policy: Policy) -> Tensors:
    try:
        return check_weights(policy, weights)
    except ValueError as error:
        hint = "" if "finite" in str(error) else " Check the spaces, and config.policy, which names the network."
        raise BadJob(f"{error}.{hint}") from None


def _values(policy: Policy, observation: Arrays) -> NDArray[np.float32]:
    no_state = np.zeros((len(next(iter(observation.values()))), 0), np.float32)
    with torch.no_grad():
        values: NDArray[np.float32] = to_numpy(
            policy.estimate_value(*to_device((observation, no_state), policy.device))
        )
    return values
