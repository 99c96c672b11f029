"""Import one library, build a model and train it, then print the peak memory in MB. Requires Linux.

Usage: python one_fit.py FRAMEWORK WORKLOAD EPOCHS
"""

import re
import sys
from pathlib import Path

from frameworks import FRAMEWORKS
from workloads import WORKLOADS

build_loop = FRAMEWORKS[sys.argv[1]][0]
workload = WORKLOADS[sys.argv[2]]
epochs = int(sys.argv[3])
train, _ = build_loop(workload, *workload.generate_data())
train(epochs)
# Unlike getrusage, VmHWM excludes the memory that the parent process held at the fork.
peak_kilobytes = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
print(peak_kilobytes / 1000)
