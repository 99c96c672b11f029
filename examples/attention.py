"""Train one causal attention head to reverse a sequence of eight digits, and plot its attention weights.

Vaswani et al., "Attention Is All You Need", 2017.
"""

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg
from minigrad import nn, optim

VOCABULARY_SIZE = 10
DIGIT_COUNT = 8
SEQUENCE_LENGTH = 2 * DIGIT_COUNT - 1  # the last token is a target, but never an input
EMBEDDING_DIM = 32
BATCH_SIZE = 16
STEP_COUNT = 2000


class AttentionHead(nn.Module):
    """Token and position embeddings, one causal self-attention head, and an output projection."""

    def __init__(self):
        self.token = nn.Embedding(VOCABULARY_SIZE, EMBEDDING_DIM)
        self.position = nn.Embedding(SEQUENCE_LENGTH, EMBEDDING_DIM)
        self.query = nn.Linear(EMBEDDING_DIM, EMBEDDING_DIM, bias=False, gain=0.5)
        self.key = nn.Linear(EMBEDDING_DIM, EMBEDDING_DIM, bias=False, gain=0.5)
        self.value = nn.Linear(EMBEDDING_DIM, EMBEDDING_DIM, bias=False, gain=0.5)
        self.out = nn.Linear(EMBEDDING_DIM, VOCABULARY_SIZE, gain=1)

    def forward(self, tokens):
        """Return the next-token logits, and the attention weights of shape (batch, query, key)."""
        x = self.token(tokens) + self.position.weight
        scores = self.query(x) @ self.key(x).mT / EMBEDDING_DIM**0.5
        causal_mask = np.tri(SEQUENCE_LENGTH, dtype=bool)  # query i attends only to keys 0 to i
        attention = mg.where(causal_mask, scores, -np.inf).softmax()
        return self.out(attention @ self.value(x)), attention


mg.manual_seed(0)
model = AttentionHead()
optimizer = optim.Adam(model.parameters(), lr=0.003)


@mg.compile
def train_step(tokens):
    """Update the model on one batch of sequences, and return the loss."""
    optimizer.zero_grad()
    logits, _ = model(tokens[:, :-1])
    # The first half of a sequence is random, so the loss covers only the second half.
    output_logits = logits[:, -DIGIT_COUNT:].reshape(-1, VOCABULARY_SIZE)
    targets = tokens[:, -DIGIT_COUNT:].flatten()
    loss = nn.cross_entropy(output_logits, targets)
    loss.backward()
    optimizer.step()
    return loss


def sample_sequences(sequence_count, rng):
    """Return sequences of `DIGIT_COUNT` random digits followed by the same digits in reverse order."""
    digits = rng.integers(VOCABULARY_SIZE, size=(sequence_count, DIGIT_COUNT))
    return np.hstack([digits, digits[:, ::-1]])


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    for _ in range(STEP_COUNT):
        train_step(sample_sequences(BATCH_SIZE, rng))

    test_tokens = sample_sequences(1000, rng)
    logits, attention = model.predict(test_tokens[:, :-1])
    predictions = logits[:, -DIGIT_COUNT:].argmax(axis=2)
    accuracy = (predictions == test_tokens[:, DIGIT_COUNT:]).mean()
    print("input", *test_tokens[0, :DIGIT_COUNT], "prediction", *predictions[0])
    print(f"test accuracy {accuracy:.1%}")

    figure, axes = plt.subplots(figsize=(5, 4), layout="constrained")
    heatmap = axes.imshow(attention.mean(axis=0), cmap="Blues")
    figure.colorbar(heatmap, label="mean attention weight")
    axes.set(xlabel="key position", ylabel="query position", title="Attention reverses the first half")
    axes.set_xticks(range(0, SEQUENCE_LENGTH, 2))
    figure.savefig("attention.png")
