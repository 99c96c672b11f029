"""AdaDelta keeps a moving average of its squared updates, which gives each update the units of w.

Without that average the rule is RMSprop, whose step size is about lr, whether w is in meters or in millimeters.
"""

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg


def measure_distances(optimizer_name, units_per_meter, **hyperparameters):
    """Minimize w²/2 from w = 1 meter, and return the distance from the minimum at each step, in meters."""
    result = mg.minimize(lambda w: w * w / 2, units_per_meter, optimizer_name, max_steps=150, gtol=0, **hyperparameters)
    return np.abs(result.path) / units_per_meter


distances = {
    "RMSprop": {
        "meters": measure_distances("rmsprop", 1, lr=0.01, alpha=0.9),
        "millimeters": measure_distances("rmsprop", 1000, lr=0.01, alpha=0.9),
    },
    "Adadelta": {
        "meters": measure_distances("adadelta", 1, eps=1e-5),
        # eps is added to squared lengths, so it must be converted to the new unit too.
        "millimeters": measure_distances("adadelta", 1000, eps=1e-5 * 1000**2),
        "millimeters, with unscaled eps": measure_distances("adadelta", 1000, eps=1e-5),
    },
}
for name, curves in sorted(distances.items()):
    for unit, curve in curves.items():
        print(f"{name:8} ends {curve[-1]:.3f} m from the minimum, with w in {unit}")

figure, subplots = plt.subplots(1, 2, figsize=(10, 3.4), sharey=True, layout="constrained")
for axes, (name, curves) in zip(subplots, distances.items(), strict=True):
    for (unit, curve), line_style in zip(curves.items(), ("-", "--", ":"), strict=False):
        axes.plot(curve, line_style, linewidth=2.5, label=f"in {unit}")
    axes.set(xlabel="step", title=name)
    axes.legend(loc=(0.38, 0.6), fontsize=9)
subplots[0].set(ylabel="distance from the minimum, m")
figure.savefig("adadelta.png")
