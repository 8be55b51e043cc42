"""The pages that the benchmarks use."""

from stream.experiment.file import Experiment


def page(name, sizes, **fields):
    slots = {f"slot{s}": [f"variant{v}" for v in range(size)] for s, size in enumerate(sizes)}
    return Experiment.from_dict({"name": name, "window": "30m", "slots": slots, **fields})


PAGES = {
    "48 layouts": page("small", [2, 3, 2, 2, 2]),
    "3 slots of 8, context": page("grid", [8, 8, 8], context={"device": ["mobile", "desktop", "tablet"]}),
    "10 slots of 8": page("wide", [8] * 10),
}

# The fourth page of the speed benchmarks uses all that a shop would.
LISTED = {
    "device": ["mobile", "desktop", "tablet"],
    "source": ["direct", "search", "social", "email", "ads"],
    "returning": ["no", "yes"],
    "weekday": ["mon", "tue", "wed", "thu", "fri", "sat", "sun"],
}
SHOP = page(
    "shop",
    [3, 4, 2, 3],
    attribution="visitor",
    control={f"slot{slot}": "variant0" for slot in range(4)},
    context=LISTED
    | dict.fromkeys(["basket", "items", "days_since_order"], "number")
    | dict.fromkeys(["country", "campaign", "category"], "text"),
    goal={"metric": "purchase", "value": True, "signals": ["add_to_cart"]},
    guardrails={"page_error": {"at_most": "+20%"}},
)
SPEED_PAGES = PAGES | {"shop": SHOP}
METRIC_RATES = {"": 0.03, "purchase": 0.03, "add_to_cart": 0.1, "page_error": 0.005}  # of the trials


def contexts(experiment, rng, size):
    """Each context key's values for so many visitors. Numbers are skewed, and texts have a long tail."""
    unlisted = {
        "basket": lambda: rng.lognormal(3.5, 1.0, size).round(2).tolist(),
        "items": lambda: (1 + rng.poisson(2, size)).tolist(),
        "days_since_order": lambda: rng.exponential(40, size).astype(int).tolist(),
        "country": lambda: [f"C{rank % 200}" for rank in rng.zipf(1.8, size).tolist()],
        "campaign": lambda: [f"campaign-{rank % 20_000}" for rank in rng.zipf(1.3, size).tolist()],
        "category": lambda: [f"Category {rank % 600}" for rank in rng.zipf(1.5, size).tolist()],
    }
    return {
        key: unlisted[key]() if isinstance(values, str) else rng.choice(values, size).tolist()
        for key, values in experiment.context.items()
    }
