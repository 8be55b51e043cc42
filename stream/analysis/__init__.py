"""From trials to estimates and a verdict."""
