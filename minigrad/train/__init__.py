"""The training loop, checkpoints and model files.

Read `step.py` (one step), then `executors.py` (many steps, eager or compiled), `trainer.py` (one epoch) and `fit.py`.
"""
