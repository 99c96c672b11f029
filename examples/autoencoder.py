"""Train a variational autoencoder with a 2-D latent space on the digits, and plot the latent space.

Kingma and Welling, "Auto-Encoding Variational Bayes", 2014.
"""

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg
from minigrad import nn, optim

BATCH_SIZE = 32
STEP_COUNT = 15_000


class Autoencoder(nn.Module):
    """An encoder from 64 pixels to a Gaussian over two latent variables, and a decoder back to pixels."""

    def __init__(self):
        self.encoder = nn.MLP([64, 64, 4])
        self.decoder = nn.MLP([2, 64, 64])

    def forward(self, pixels):
        """Return the pixel logits, and the mean and log-variance of the latent distribution."""
        mean, log_variance = mg.split(self.encoder(pixels), 2, axis=1)
        # Reparameterization trick: the noise is an input, so gradients flow to mean and log_variance.
        latent = mean + (log_variance / 2).exp() * mg.randn(mean.shape)
        return self.decoder(latent), mean, log_variance


mg.manual_seed(0)
model = Autoencoder()
optimizer = optim.Adam(model.parameters(), lr=0.002)


def compute_negative_elbo(pixels):
    """Return the reconstruction loss plus the KL divergence from a standard normal prior, per image."""
    logits, mean, log_variance = model(pixels)
    kl_divergence = (mean**2 + log_variance.exp() - log_variance - 1).sum() / 2
    reconstruction_loss = nn.binary_cross_entropy_with_logits(logits, pixels, reduction="sum")
    return (reconstruction_loss + kl_divergence) / len(pixels)


@mg.compile
def train_step(pixels):
    """Update the model on one batch of images, and return the loss."""
    optimizer.zero_grad()
    loss = compute_negative_elbo(pixels)
    loss.backward()
    optimizer.step()
    return loss


def decode_latent_grid():
    """Decode an 8×8 grid of latent vectors, and tile the padded images into one 80×80 array."""
    coordinates = np.linspace(-1.75, 1.75, 8)
    latents = [(x, y) for y in coordinates[::-1] for x in coordinates]
    images = mg.sigmoid(model.decoder.predict(latents)).data
    images = images.reshape(8, 8, 8, 8)  # (grid row, grid column, height, width)
    padded_images = np.pad(images, [(0, 0), (0, 0), (1, 1), (1, 1)])
    return padded_images.swapaxes(1, 2).reshape(80, 80)


if __name__ == "__main__":
    (X, _), (X_test, y_test) = mg.datasets.split_digits()
    rng = np.random.default_rng(0)
    for _ in range(STEP_COUNT):
        batch_indices = rng.integers(len(X), size=BATCH_SIZE)
        train_step(X[batch_indices])

    # The baseline predicts the mean training image for every input.
    mean_image = X.mean(axis=0).clip(1e-4)
    baseline_loss = -(X_test * np.log(mean_image) + (1 - X_test) * np.log(1 - mean_image)).sum(axis=1).mean()
    test_loss = compute_negative_elbo(X_test)
    print(f"Test loss in nats per image: baseline {baseline_loss:.1f}, model {test_loss:.1f}")

    figure, (latent_axes, image_axes) = plt.subplots(1, 2, figsize=(8.6, 4), layout="constrained")
    _, latent_means, _ = model.predict(X_test)
    scatter = latent_axes.scatter(*latent_means.T, c=y_test, cmap="tab10", s=10, vmin=-0.5, vmax=9.5)
    latent_axes.set(title="Latent means of the test images", xlim=(-3, 3), ylim=(-3, 3), aspect="equal")
    figure.colorbar(scatter, ticks=range(10), label="digit")
    image_axes.imshow(decode_latent_grid(), cmap="gray_r", extent=(-2, 2, -2, 2))
    image_axes.set(title="Decoded latent grid")
    figure.savefig("autoencoder.png")
