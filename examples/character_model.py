"""Train a character-level language model on Python identifiers, and sample new ones.

The model predicts the next character from the previous three.
"""

import importlib
import re

import numpy as np

import minigrad as mg
from minigrad import nn, optim

VOCABULARY = ".abcdefghijklmnopqrstuvwxyz_"
BOUNDARY_TOKEN = VOCABULARY.index(".")  # pads the start of a name, and marks its end
CONTEXT_LENGTH = 3
EMBEDDING_DIM = 10
BATCH_SIZE = 32
STEP_COUNT = 20_000
TEST_NAME_COUNT = 200
MODULE_NAMES = "argparse asyncio builtins collections datetime decimal inspect logging math os pathlib socket unittest"

mg.manual_seed(0)
model = nn.Sequential(
    nn.Embedding(len(VOCABULARY), EMBEDDING_DIM),
    nn.Flatten(),
    nn.MLP([EMBEDDING_DIM * CONTEXT_LENGTH, 200, len(VOCABULARY)], "tanh"),
)
optimizer = optim.Adam(model.parameters(), lr=optim.schedules.cosine(0.005, total_steps=STEP_COUNT))


@mg.compile
def train_step(contexts, targets):
    """Update the model on one batch of contexts and their next tokens, and return the loss."""
    optimizer.zero_grad()
    loss = nn.cross_entropy(model(contexts), targets)
    loss.backward()
    optimizer.step()
    return loss


def collect_identifiers():
    """Return the lowercase names defined in the modules of `MODULE_NAMES` and in their classes."""
    names = []
    for module_name in MODULE_NAMES.split():
        module = importlib.import_module(module_name)
        for name, member in vars(module).items():
            names.append(name)
            if isinstance(member, type):
                names.extend(vars(member))
    return sorted({name.strip("_") for name in names if re.fullmatch("_*[a-z][a-z_]*", name)})


def build_dataset(names):
    """Return the contexts and the target tokens: one sample for each character and for each end of a name."""
    contexts = []
    targets = []
    for name in names:
        context = [BOUNDARY_TOKEN] * CONTEXT_LENGTH
        for character in name + ".":
            token = VOCABULARY.index(character)
            contexts.append(context)
            targets.append(token)
            context = [*context[1:], token]
    return np.array(contexts), np.array(targets)


def sample_name(rng):
    """Sample tokens from the model until it produces `BOUNDARY_TOKEN`, and return them as a string."""
    context = [BOUNDARY_TOKEN] * CONTEXT_LENGTH
    name = ""
    while True:
        logits = model.predict([context])[0]
        # Gumbel-max trick: this argmax is a sample from softmax(logits).
        token = int((logits + rng.gumbel(size=len(VOCABULARY))).argmax())
        if token == BOUNDARY_TOKEN:
            return name
        name += VOCABULARY[token]
        context = [*context[1:], token]


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    names = list(rng.permutation(collect_identifiers()))
    X_test, y_test = build_dataset(names[:TEST_NAME_COUNT])
    X, y = build_dataset(names[TEST_NAME_COUNT:])
    for _ in range(STEP_COUNT):
        batch_indices = rng.integers(len(X), size=BATCH_SIZE)
        train_step(X[batch_indices], y[batch_indices])

    token_frequencies = np.bincount(y, minlength=len(VOCABULARY)) / len(y)
    baseline_loss = -np.log(token_frequencies[y_test]).mean()
    test_loss = nn.cross_entropy(model.predict(X_test), y_test)
    print(f"{len(names):,} names. Loss on {TEST_NAME_COUNT} test names, in nats per character:")
    print(f"unigram baseline {baseline_loss:.2f}")
    print(f"model {test_loss:.2f}")
    print("Samples:", *(sample_name(rng) for _ in range(12)))
