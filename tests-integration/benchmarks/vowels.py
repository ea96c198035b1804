"""Test accuracy of `ESNClassifier(reservoir_size=500)` on Japanese Vowels: python vowels.py DATA."""

import argparse
from pathlib import Path

import numpy as np

from resdag.sklearn import ESNClassifier


def read_dataset(path):
    """Read a `.ts` file, in which each line has the channels and the label, separated by colons."""
    cases = [line.split(":") for line in path.read_text().partition("@data")[2].split()]
    sequences = [np.array([part.split(",") for part in case[:-1]], float).T for case in cases]
    return sequences, np.array([case[-1] for case in cases])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="the directory of JapaneseVowels_TRAIN.ts and _TEST.ts"
    )
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    training, test = (
        read_dataset(options.data / f"JapaneseVowels_{part}.ts") for part in ("TRAIN", "TEST")
    )
    for seed in range(options.seeds):
        scores = []
        for create_order in (np.arange, np.random.default_rng(seed).permutation):
            training_indices, test_indices = (
                create_order(len(training[1])),
                create_order(len(test[1])),
            )
            classifier = ESNClassifier(reservoir_size=500, seed=seed)
            classifier.fit(
                [training[0][i] for i in training_indices], training[1][training_indices]
            )
            scores.append(
                classifier.score([test[0][i] for i in test_indices], test[1][test_indices])
            )
        print(f"seed {seed}: {scores[0]:.2%} in the files' order, {scores[1]:.2%} shuffled")


if __name__ == "__main__":
    main()
