"""`FiniteDifferences`: the `Method` through which a run builds the finite-difference learner and master."""

from collections.abc import Mapping

import torch

from simmaster.config.registry import ALGORITHMS, load
from simmaster.finite_differences.learner import FiniteDifferenceLearner
from simmaster.finite_differences.master import Coordinator, FiniteDifferenceMaster
from simmaster.learn.collectives import Collectives
from simmaster.learn.handle import LearnerHandle
from simmaster.policy.factory import build_policy
from simmaster.training.episode_stats import EpisodeStats
from simmaster.training.method import Method, PolicySpec, RunPolicies, check_kind


class FiniteDifferences(Method):
    """Learns from the returns of perturbed policies, which workers play by themselves."""

    master = FiniteDifferenceMaster

    def build_learner(self, spec: PolicySpec, device: torch.device, collectives: Collectives | None) -> LearnerHandle:
        config, learner_class = spec.config, load(ALGORITHMS[str(spec.config.algorithm.name)].implementation)
        check_kind(spec, "actor_critic")
        with spec.first_weights_seeded():
            policy = build_policy(spec.spaces, config.policy).to(device)
            return LearnerHandle(learner_class(policy, config.algorithm, config.run.seed))

    def footprint(self, spec: PolicySpec, learner: LearnerHandle) -> dict[str, int]:
        assert isinstance(learner.learner, FiniteDifferenceLearner)
        workers = spec.placement.local_simulators
        return learner.learner.footprint(spec.config.env.count if workers else 0, workers)

    def build_progress(
        self,
        policies: RunPolicies,
        learners: Mapping[str, LearnerHandle],
        stats: EpisodeStats,
        collectives: Collectives | None,
    ) -> Coordinator:
        name, checkpoint = policies.mapping.lead, policies.checkpoint
        steps, masked = (checkpoint.facts["steps"], checkpoint.facts["masked"][name]) if checkpoint else (0, False)
        return Coordinator(learners[name], stats, steps, policies.config.run.steps, masked)
