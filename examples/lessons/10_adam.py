"""Adam's step size depends on lr and not on the gradient's magnitude. Bias correction keeps its early steps near lr."""

import matplotlib.pyplot as plt
import numpy as np

from minigrad import explain

LR = 0.001


def measure_first_step(optimizer_name, gradient):
    """Return the size of the first step on a quadratic whose initial gradient is `gradient`."""
    traces = explain.trace_minimize(lambda w: gradient * w * w / 2, 1.0, optimizer_name, 1, lr=LR)
    return traces[0].parameters["x"].step


# Dividing by √V cancels the gradient's magnitude, so lr alone sets the step size.
gradients = np.geomspace(1e-4, 1e4, 9)
first_steps = {}
for name in ("SGD", "Adam"):
    steps = [measure_first_step(name, gradient) for gradient in gradients]
    first_steps[name] = steps
    print(f"{name:4} takes a first step of {min(steps):.3g} to {max(steps):.3g}, for gradients of 0.0001 to 10000")

# m and V start at 0, and V converges much more slowly than m. So without bias correction, m/√V is too large.
traces = explain.trace_minimize(lambda w: w, 0.0, "adam", 2000, lr=LR)  # the gradient is always 1
updates = [trace.parameters["x"] for trace in traces]
corrected_steps = np.array([update.step / LR for update in updates])
uncorrected_steps = np.array([update.state["m"] / np.sqrt(update.state["V"]) for update in updates])
max_index = uncorrected_steps.argmax()
print(f"with bias correction, step / lr is {corrected_steps.min():.2f} to {corrected_steps.max():.2f}")
print(
    f"without, it is {uncorrected_steps[0]:.2f} at t = 1, and {uncorrected_steps[max_index]:.2f} at t = {max_index + 1}"
)
print(f"\n{traces[11].update()}")

figure, (scale_axes, bias_axes) = plt.subplots(1, 2, figsize=(10, 3.4), layout="constrained")
for name, steps in first_steps.items():
    scale_axes.loglog(gradients, steps, ".-", label=name)
scale_axes.set(xlabel="gradient magnitude", ylabel="size of the first step", title=f"Both at lr = {LR}")
scale_axes.legend()
t = np.arange(1, len(traces) + 1)
bias_axes.semilogx(t, uncorrected_steps, "C3", label="without bias correction")
bias_axes.semilogx(t, corrected_steps, "C1", label="Adam")
bias_axes.set(xlabel="step t", ylabel="step / lr", ylim=(0, 8.5), title="On a constant gradient")
bias_axes.legend(ncols=2)
figure.savefig("adam.png")
