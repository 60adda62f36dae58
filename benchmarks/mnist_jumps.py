"""The MNIST benchmark for MeanFlow, at one call and at two."""

from benchmarks import mnist


def run(data):
    mnist.run(data, "MeanFlow", "meanflow", ((1, 1), (1, 2)))
