"""The check on variants that the learner has found broken. The report adds what it sees in the settled trials."""

from stream.experiment.revisions import Definition
from stream.experiment.spans import format_second, format_span, without
from stream.records.health import Finding
from stream.records.reactions import BrokenSpan, Reactions

NONE_SILENT = Finding("silent_variant", "ok", "No variant lacks its conversions while others have theirs.")


def check_variants(reactions: Reactions, definition: Definition) -> Finding:
    """The report counts the trials that the bandit leaves out, so it may still favour a variant for its past."""
    if demoted := sorted(reactions.demoted, key=lambda fall: fall.ratio):
        fall, others = demoted[0], ", ".join(each.subject for each in demoted[1:])
        return Finding(
            "silent_variant",
            "fault" if fall.is_stop else "doubt",
            f"{fall.describe()}, so it is demoted{f', as is {others}' * bool(others)}. Mend it, and it is taken back; "
            "or take it out of the experiment. If the fall is real and is to count, "
            f"`mvt-stream relearn` with --from {format_second(fall.start_ms)} and the present time as --to.",
        )
    for span in reversed(reactions.left_out):
        if _matters(span, definition):
            return Finding(
                "silent_variant",
                "warning",
                f"{span.subject} lacked its conversions {format_span(span.start_ms, span.end_ms)}. The bandit leaves "
                "out its trials of that time, and the report counts them unless you `mvt-stream ignore` that span.",
            )
    return NONE_SILENT


def _matters(span: BrokenSpan, definition: Definition) -> bool:
    """It does not if it is ignored, or if its variant has been removed."""
    for place, code in span.codes:
        column = definition.catalog.columns[place]
        if column.is_slot and column.values[code - 1] not in definition.experiment.slots.get(column.name, ()):
            return False
    return bool(without([(span.start_ms, span.end_ms)], definition.ignored))
