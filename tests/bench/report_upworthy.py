"""Reports on real headline × image tests from the Upworthy Research Archive, and on shuffled copies of them.

python -m tests.bench.report_upworthy CSV

The file has the archive's columns clickability_test_id, headline, eyecatcher_id, impressions and clicks.
"""

import sys
import tempfile
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy.stats import chi2, chi2_contingency

from stream.analysis.analysis import analyse
from stream.experiment.catalog import Catalog
from stream.experiment.file import Experiment
from stream.tables.table import read_table

SLOTS = ("headline", "eyecatcher_id")
SHUFFLES = 20


def reference(rows):
    """P-values from statsmodels for pairs, and from Pearson's test for any difference."""
    cells = rows.groupby(list(SLOTS))[["impressions", "conversions"]].sum().reset_index()
    cells["missed"] = cells.impressions - cells.conversions
    family = sm.families.Binomial(sm.families.links.Probit())
    fit = smf.glm("conversions + missed ~ headline + eyecatcher_id", cells, family=family).fit()
    return chi2.sf(fit.deviance, fit.df_resid), chi2_contingency(cells[["conversions", "missed"]]).pvalue


def study(rows, path, rng):
    experiment = Experiment(name="upworthy", window="1h", slots={slot: sorted(set(rows[slot])) for slot in SLOTS})
    catalog = Catalog.of(experiment)
    rows.to_csv(path, index=False)
    tallies = read_table(path, catalog)
    report, (pairs_p, any_p) = analyse(experiment, catalog, tallies), reference(rows)
    shuffled = rng.multivariate_hypergeometric(tallies.impressions, report.conversions, SHUFFLES)
    nulls = [analyse(experiment, catalog, msgspec.structs.replace(tallies, conversions=row)) for row in shuffled]
    return {
        "differ": report.layouts_differ,
        "ship": report.decision == "ship",
        "any_p": any_p,
        "pairs_p": report.interactions_p_value,
        "reference_p": pairs_p,
        "false": sum(null.layouts_differ for null in nulls),
    }


def main(source):
    table, rng = pd.read_csv(source).rename(columns={"clicks": "conversions"}), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        tests = table.groupby("clickability_test_id")
        found = pd.DataFrame([study(rows, Path(folder, "test.csv"), rng) for _, rows in tests])
    clear = found.any_p < 1e-4
    print(f"| {len(found)} tests, {table.impressions.sum():,} impressions | |\n|---|---|")
    print(f"| Layouts differ | {found.differ.sum()} |\n| Ship | {found.ship.sum()} |")
    print(f"| Found, of those where Pearson's test gives p < 0.0001 | {found.differ[clear].sum()} of {clear.sum()} |")
    print(f"| Smallest Pearson p among those not found | {found.any_p[~found.differ].min():.2g} |")
    print(f"| Pairs p < 0.05 | {(found.pairs_p < 0.05).sum()} of {found.pairs_p.count()} with enough data |")
    print(f"| Largest gap to statsmodels' p-value | {(found.pairs_p - found.reference_p).abs().max():.0e} |")
    print(f"| Layouts differ after shuffling the clicks | {found['false'].sum()} of {SHUFFLES * len(found)} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
