"""A classification set played as a bandit: the classes are one slot's variants, and only the right one converts."""

from pathlib import Path

import numpy as np
import pandas as pd

BATCH = 100  # visitors between one update and the next


class DataSet:
    """From `path:label`, a CSV file and the column that holds the class. Numeric columns are numbers, others text."""

    def __init__(self, argument):
        path, label = argument.rsplit(":", 1)
        table = pd.read_csv(path, keep_default_na=False, na_values=[""])
        self.name = Path(path).stem
        self.labels, classes = pd.factorize(table.pop(label), sort=True)
        self.classes = len(classes)
        self.table = table.set_axis([f"key{k}" for k in range(table.shape[1])], axis=1)
        self.numbers = list(self.table.select_dtypes("number"))
        self.texts = [key for key in self.table if key not in self.numbers]
        self.table[self.texts] = self.table[self.texts].fillna("")

    def standardised(self):
        """The numbers, with the mean and spread of the whole set taken out. No live system knows those."""
        numbers = self.table[self.numbers]
        return ((numbers - numbers.mean()) / numbers.std()).fillna(0)

    def matrix(self):
        """A constant, the standardised numbers, and a column for each text value."""
        texts = [pd.get_dummies(self.table[key]) for key in self.texts]
        return np.column_stack([np.ones(len(self.labels)), self.standardised(), *texts]).astype(float)


def loss(data, entrant, shuffle, rows=None):
    """The share of visitors who were shown a wrong class, over one pass. `rows` cuts the pass short."""
    order = np.random.default_rng(shuffle).permutation(len(data.labels))[:rows]
    player, wrong = entrant(data, np.random.default_rng([shuffle, 1])), 0
    for start in range(0, len(order), BATCH):
        batch = order[start : start + BATCH]
        shown = player.choose(batch)
        converted = shown == data.labels[batch]
        player.learn(batch, shown, converted)
        wrong += int((~converted).sum())
    return wrong / len(order)
