"""A sweep with Optuna, in one process. Trials that fall behind are pruned.

pip install optuna
python examples/optuna_sweep.py --trials 20
"""

import argparse

import optuna

import simmaster

STAGES = 5  # The pruner compares trials at equal stages, and reports come at uneven steps.


def objective(trial, steps):
    def prune(run, metrics):
        stage = STAGES * metrics["steps"] // steps
        if metrics["return_mean"] is not None and stage > trial.user_attrs.get("stage", 0):
            trial.set_user_attr("stage", stage)
            trial.report(metrics["return_mean"], stage)
            if trial.should_prune():
                run.stop()

    changes = {
        "algorithm.lr": trial.suggest_float("lr", 1e-6, 1e-2, log=True),
        "algorithm.epochs": trial.suggest_int("epochs", 1, 8),
        "run.steps": steps,
        "run.return_window": 30,
    }
    summary = simmaster.train("cartpole.yaml", changes, [prune])
    if summary["stop_reason"] == "callback":
        raise optuna.TrialPruned
    return summary["return_mean"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--steps", type=int, default=20_000)
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    pruner = optuna.pruners.MedianPruner(n_startup_trials=1, n_warmup_steps=2)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0), pruner=pruner)
    study.enqueue_trial({"lr": 3e-3, "epochs": 8})  # A good guess and a poor one, to give the search its bearings.
    study.enqueue_trial({"lr": 1e-6, "epochs": 1})
    study.optimize(lambda trial: objective(trial, options.steps), n_trials=options.trials)
    for trial in study.trials:
        print(trial.state.name.lower(), trial.params, f"return {trial.value:.0f}")
    print("best", study.best_params)
