"""Your own data, as arrays or as a torch Dataset for each domain: python examples/own_data.py"""

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset

from fedrbn_ray import api

images, labels = load_digits(return_X_y=True)
images = images.reshape(-1, 8, 8) / 16  # Floats in [0, 1], or uint8. Never normalise them.
plain, rest = np.array_split(np.arange(len(images)), 2)
inverted = TensorDataset(torch.tensor(1 - images[rest]), torch.tensor(labels[rest]))

# A fifth of each domain becomes its test split, unless you give {"train": ..., "test": ...}.
data = {"plain": (images[plain], labels[plain]), "inverted": inverted}
run = api.train(data, rounds=10, backend="local")
print(run.results[["method", "lambda", "ra", "sa"]])

evaluations = api.evaluate(run, ["fgsm", "pgd"], steps=50, backend="local")
print(evaluations[["attack", "epsilon", "ra", "worst_ra"]])
