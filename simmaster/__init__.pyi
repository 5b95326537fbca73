# For editors and type checkers, which cannot follow the lazy imports in __init__.py.
from simmaster.algorithms.algorithm import Algorithm as Algorithm
from simmaster.algorithms.off_policy import OffPolicyAlgorithm as OffPolicyAlgorithm
from simmaster.algorithms.ppo import PPO as PPO
from simmaster.comparison.compare import compare as compare
from simmaster.envs.multiprocessing.env import MultiprocessingEnv as MultiprocessingEnv
from simmaster.errors import ConfigError as ConfigError
from simmaster.errors import RunError as RunError
from simmaster.master.batched_predictor import BatchedPredictor as BatchedPredictor
from simmaster.master.hooks import TransitionExperience as TransitionExperience
from simmaster.master.master import SimulatorMaster as SimulatorMaster
from simmaster.policy.distributions import Distribution as Distribution
from simmaster.policy.policy import Policy as Policy
from simmaster.runtime.train import train as train
from simmaster.simulators.process import SimulatorProcess as SimulatorProcess
from simmaster.simulators.process import SimulatorProcessBase as SimulatorProcessBase
from simmaster.simulators.process import SimulatorProcessStateExchange as SimulatorProcessStateExchange
from simmaster.simulators.startup import launch_simulators as launch_simulators
from simmaster.sweeps.sweep import sweep as sweep
from simmaster.tools.evaluation import evaluate as evaluate
from simmaster.tools.export import export as export
from simmaster.tools.standalone import load_policy as load_policy
from simmaster.tools.standalone import make_policy as make_policy
from simmaster.training.master import TrainingMaster as TrainingMaster
from simmaster.wire.codec import dumps as dumps
from simmaster.wire.codec import loads as loads

__version__: str
