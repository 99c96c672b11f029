"""Preset configurations that each demonstrate one training phenomenon."""

from typing import NamedTuple

DEFAULT_FIELDS = {
    "data": "spiral",
    "points": "300",
    "noise": "0.06",
    "layers": "16, 16",
    "activation": "relu",
    "start": "random",
    "seed": "0",
    "batch_size": "32",
    "optimizer": "Adam",
    "rival": "",
    "experiment": "",
}


class Experiment(NamedTuple):
    """A preset configuration, with its button label and the text that the page shows for it."""

    label: str
    question: str
    description: str
    fields: dict[str, str]  # overrides of `DEFAULT_FIELDS`


# The keys appear in shared links, so they are a stable format.
EXPERIMENTS = {
    "spiral": Experiment(
        "",  # the default experiment has no button
        "Can a small network classify a spiral?",
        "The network's inputs are each point's two coordinates, and it must predict the point's class. "
        "Press Play, and watch the decision boundary change as each step updates every weight.",
        {},
    ),
    "high_rate": Experiment(
        "High learning rate",
        "What happens when the learning rate is too high?",
        "At this learning rate each step overshoots the minimum, so the loss oscillates and the tanh units "
        "saturate. Set the learning rate to 0.01, slide back to step 0, and play again.",
        {"activation": "tanh", "optimizer.lr": "1"},
    ),
    "low_rate": Experiment(
        "Low learning rate",
        "What happens when the learning rate is too low?",
        "Every step reduces the loss, but by so little that the decision boundary hardly moves. "
        "Raise the learning rate during training, and find the value at which the loss starts to fall.",
        {"data": "circles", "optimizer": "SGD", "optimizer.lr": "0.00002"},
    ),
    "dead_units": Experiment(
        "Dead units",
        "Can a unit that never activates recover?",
        "These biases start so low that most ReLU units output 0 for every point, so they get no gradient and stay "
        "crossed out in the network below. Change the activation to leaky_relu, whose derivative is never 0.",
        {"start": "low biases"},
    ),
    "zero_weights": Experiment(
        "Zero weights",
        "Why must the weights be initialized randomly?",
        "Units with equal initial weights get equal gradients, so they stay identical, and the entire layer acts as "
        "one unit. Compare their heatmaps in the network below, and then set the initialization to random.",
        {"data": "circles", "layers": "8", "activation": "sigmoid", "start": "zeros", "optimizer.lr": "0.03"},
    ),
    "overfitting": Experiment(
        "Overfitting",
        "Can a network fit its training data too well?",
        "With a few noisy points a large network fits the noise, so the training loss falls while the test loss "
        "rises. Go back to the step with the lowest test loss, or add more points.",
        {"data": "moons", "points": "50", "noise": "0.55", "layers": "64, 64", "optimizer.lr": "0.003"},
    ),
    "momentum": Experiment(
        "Momentum",
        "What does momentum add?",
        "Both runs have the same learning rate, initial weights and batches, but Momentum adds 90% of its previous "
        "update. Where successive gradients agree its updates grow up to tenfold, and where they disagree they cancel.",
        {"optimizer": "SGD", "optimizer.lr": "0.03", "rival": "Momentum", "rival.lr": "0.03"},
    ),
    "adam": Experiment(
        "Adam vs. SGD",
        "Why is Adam the usual choice?",
        "These weights start tiny, and so do their gradients, so SGD needs over a thousand steps to make progress. "
        "Adam divides each weight's update by the magnitude of its own gradients: click a weight to see how.",
        {"layers": "16, 16, 16", "start": "tiny", "rival": "SGD", "rival.lr": "0.4"},
    ),
    "no_hidden_layer": Experiment(
        "No hidden layer",
        "Can a linear model solve XOR?",
        "With no hidden layer the decision boundary is a line, and no line separates these four quadrants. "
        "Type 8 under Hidden layers, and the network can learn a nonlinear boundary.",
        {"data": "xor", "layers": ""},
    ),
}
