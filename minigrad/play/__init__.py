"""The playground: a web page that visualizes a training run, and the local server that trains the model.

A `Run` trains a model on a `Dataset` as its `RunConfig` specifies. It has one `Trainer` per optimizer, and a `Timeline`
of checkpoints. Each browser tab has a `Session`, whose `Controller` handles the page's commands and builds the frames
that the page renders. Start reading at `trainer.py`.
"""
