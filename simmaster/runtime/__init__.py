"""Everything behind `train`: setting up a run, its main loop, metrics, checkpoints, callbacks and shutdown."""
