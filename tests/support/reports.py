"""Reports that are written out and not worked out, one for each decision."""

from msgspec.structs import replace

from stream.analysis.result import (
    ArmTotals,
    Change,
    ContextPlan,
    ContextRule,
    Estimate,
    GuardrailCheck,
    HealthCheck,
    HoldoutLift,
    RatioTest,
    Report,
    Serving,
    VariantEffect,
    Wait,
)

BEST, CONTROL = {"title": "urgent", "image": "product"}, {"title": "plain", "image": "none"}
MOBILE = {"title": "urgent", "image": "people"}
ERRORS = GuardrailCheck(
    "page_error", "+20%", None, "holds", Estimate(0.02, -0.09, 0.14), *[Estimate(0.0102, 0.009, 0.011)] * 2
)
PASSED = [HealthCheck(name, True, "As expected.") for name in ("holdout_share", "late_events")]
LOST = HealthCheck("traffic", False, "image=none has 12% fewer impressions than were decided; check its tag.", True)
PLAN = ContextPlan(
    [ContextRule({"device": "mobile"}, MOBILE, 0.7), ContextRule({}, BEST, 0.3)],
    gain=Estimate(0.098, 0.06, 0.14),
    expected_loss=0.002,
    lift_over_control=Estimate(0.41, 0.3, 0.53),
    guardrails=[ERRORS],
)
SHIP = Report(
    experiment="checkout",
    impressions=200_000,
    conversions=8_700,
    decision="ship",
    verdict="Ship it: this layout is the best or close to it.",
    health=PASSED,
    best=BEST,
    control=CONTROL,
    layouts_differ=True,
    winner=True,
    best_rate=Estimate(0.046, 0.044, 0.048),
    chance_best=0.94,
    expected_loss=0.0012,
    largest_lift=0.031,
    lift_over_control=Estimate(0.284, 0.17, 0.41),
    lift_over_median=Estimate(0.15, 0.1, 0.2),
    arms=[ArmTotals("bandit", 190_000, 8_350), ArmTotals("holdout", 10_000, 350)],
    holdout=HoldoutLift(190_000, 8_350, 10_000, 350, Estimate(0.256, 0.07, 0.47), earned=Estimate(1_700, 546, 2_670)),
    guardrails=[ERRORS],
    unseen=[("image", "video")],
    variants=[
        VariantEffect(slot, name, shown, Estimate(0.05, -0.04, 0.14), chance, won, None, BEST[slot] == name, swap)
        for slot, name, shown, won, chance, swap in (
            ("title", "plain", 31_000, 1_150, 0.001, Estimate(-0.12, -0.17, -0.07)),
            ("title", "urgent", 169_000, 7_550, 0.999, None),
            ("image", "none", 19_000, 690, 0.0, Estimate(-0.15, -0.22, -0.08)),
            ("image", "product", 140_000, 6_260, 0.94, None),
            ("image", "people", 41_000, 1_750, 0.06, Estimate(-0.04, -0.09, 0.012)),
            ("image", "video", 0, 0, 0.0, None),
        )
    ],
    tests={"pairs": RatioTest(0.4, 1.8, 2)},
    serving=Serving(BEST),
)
REPORTS = {
    report.decision: report
    for report in (
        SHIP,
        replace(SHIP, decision="ship_by_context", verdict="Ship by context: devices differ.", context_plan=PLAN),
        replace(SHIP, decision="keep_control", verdict="Keep today's page: nothing beats it.", control=BEST),
        replace(SHIP, decision="no_difference", verdict="No difference: layouts are alike.", winner=False),
        replace(SHIP, decision="fix_data", verdict="Fix the data: impressions are lost.", health=[*PASSED, LOST]),
        replace(
            SHIP,
            decision="keep_going",
            verdict="Keep going: this layout leads.",
            wait=Wait(123_456, 5.6),
            change=Change("2027-01-04T14:00:00Z", 80_000, CONTROL),
            serving=Serving(MOBILE),
        ),
    )
}
