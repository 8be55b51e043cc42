"""Vowpal Wabbit and bayesianbandits as players of a `DataSet`, and the search for their best settings."""

from functools import partial

import numpy as np

from tests.bench.context_sets import loss

_SEARCH_SHUFFLE = 0
_SEARCH_ROWS = 8_200  # every setting that is tried plays this many
_FINALISTS = 4  # and the best play the whole set


class VowpalWabbit:
    """`--cb_explore_adf -q UA`, with the visitor in the shared namespace U and the class in A."""

    SETTINGS = (
        (
            "--squarecb --gamma_scale 1000",
            "--squarecb --gamma_scale 100",
            "--squarecb --gamma_scale 10",
            "--squarecb --gamma_scale 1000 --elim --mellowness 0.01",
            "--epsilon 0",
            "--epsilon 0.02",
            "--regcbopt --mellowness 0.001",
            "--regcbopt --mellowness 0.1",
            "--bag 4 --greedify",
            "--cover 4 --nounif --psi 0.01",
            "--softmax --lambda 30",
        ),
        ("-l 0.5", "-l 0.01", "-l 0.03", "-l 0.1", "-l 0.25", "-l 1", "-l 3", "-l 10"),
        ("--cb_type mtr", "--cb_type dr", "--cb_type ips"),
        ((-1, 0), (0, 1), (-1, 1)),  # the costs of a right and a wrong class
        ("", "--power_t 0", "--coin", "--loss_function logistic"),
    )

    def __init__(self, data, rng, setting):
        from vowpalwabbit import Workspace

        exploration, rate, estimator, self.costs, update = setting
        if "logistic" in update:
            self.costs = (-1, 1)  # the only labels that it takes
        if "cb" in exploration:
            estimator = f"--cb_type mtr --cb_min_cost {self.costs[0]} --cb_max_cost {self.costs[1]}"
        self.vw = Workspace(f"--cb_explore_adf -q UA --quiet {exploration} {rate} {estimator} {update}")
        self.rng, self.actions = rng, [f"|A class{k}" for k in range(data.classes)]
        # Spaces, colons and bars mean something in its input.
        self.texts = data.table[data.texts].replace(r"[\s:|]", "_", regex=True).to_numpy()
        self.numbers = data.standardised().to_numpy()

    def choose(self, rows):
        self.visitors = [self._visitor(row) for row in rows]
        chances = np.array([self.vw.predict([visitor, *self.actions]) for visitor in self.visitors]).cumsum(axis=1)
        shown = (chances < self.rng.random((len(rows), 1)) * chances[:, -1:]).sum(axis=1)
        self.chances = np.diff(chances, prepend=0)[np.arange(len(rows)), shown]
        return shown

    def learn(self, rows, shown, converted):
        for visitor, action, chance, right in zip(self.visitors, shown, self.chances, converted.tolist(), strict=True):
            actions = self.actions.copy()
            actions[action] = f"0:{self.costs[not right]}:{chance} {actions[action]}"
            self.vw.learn([visitor, *actions])

    def _visitor(self, row):
        numbers = [f"n{k}:{number:.5g}" for k, number in enumerate(self.numbers[row].tolist())]
        return " ".join(["shared |U", *numbers, *(f"t{k}={text}" for k, text in enumerate(self.texts[row]))])


class BayesianBandits:
    """Its `ContextualAgent`, with a model for each class."""

    SETTINGS = (
        (("UpperConfidenceBound", 0.68), ("UpperConfidenceBound", 0.9), ("ThompsonSampling",), ("EpsilonGreedy", 0.0)),
        ("logistic", "normal 4", "normal 25", "normal 200"),  # with the precision of the noise
        (1.0, 0.003, 0.01, 0.03, 0.1, 0.3, 3.0, 10.0),  # the prior's precision
    )

    def __init__(self, data, rng, setting):
        import bayesianbandits as library

        (policy, *arguments), model, alpha = setting

        def learner():
            if model == "logistic":
                return library.BayesianGLM(alpha=alpha, approximator=library.LaplaceApproximator(n_iter=10))
            return library.NormalRegressor(alpha=alpha, beta=float(model.split()[1]))

        arms = [library.Arm(k, learner=learner()) for k in range(data.classes)]
        policy = getattr(library, policy)(*arguments, **({"samples": 200} if arguments else {}))
        self.agent, self.matrix = library.ContextualAgent(arms, policy, random_seed=rng), data.matrix()

    def choose(self, rows):
        return np.array(self.agent.pull(self.matrix[rows]))

    def learn(self, rows, shown, converted):
        for action in np.unique(shown).tolist():
            own = shown == action
            self.agent.select_for_update(action).update(self.matrix[rows[own]], converted[own].astype(float))


PEERS = {"Vowpal Wabbit": VowpalWabbit, "bayesianbandits": BayesianBandits}


def best_setting(data, peer):
    """Varies one option at a time, twice over. Returns the best setting, and how many were tried."""
    losses = {}

    def played(setting, rows=_SEARCH_ROWS):
        if (setting, rows) not in losses:
            losses[setting, rows] = loss(data, partial(peer, setting=setting), _SEARCH_SHUFFLE, rows)
        return losses[setting, rows]

    best = tuple(choices[0] for choices in peer.SETTINGS)
    for place, choices in 2 * list(enumerate(peer.SETTINGS))[::-1]:
        best = min(((*best[:place], choice, *best[place + 1 :]) for choice in choices), key=played)
    tried = sorted((setting for setting, _ in losses), key=played)
    distinct = list({played(setting): setting for setting in tried}.values())  # some options override others
    return min(distinct[:_FINALISTS], key=partial(played, rows=max(len(data.labels), _SEARCH_ROWS))), len(tried)
