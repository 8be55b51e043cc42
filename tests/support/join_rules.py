"""The rules for aliases, copies and refunds under visitor attribution, written the slow, obvious way.

Times are in ms. An alias is (time, id, id), an impression is (time, id), and a conversion is its JSON as a dict.
"""

import math
from collections import Counter
from dataclasses import dataclass

from stream.events.arrays import VISITOR_SALT
from stream.events.ids import hash_ids

WEEK_MS, WEEKS = 7 * 86_400_000, 8


def recent(earlier_ms, time_ms):
    return time_ms // WEEK_MS - earlier_ms // WEEK_MS <= WEEKS


def rank(id):
    """What settles ties between ids."""
    return int(hash_ids([id])[0] ^ VISITOR_SALT)


@dataclass
class Link:
    ids: frozenset
    first_ms: int
    last_ms: int
    cut_ms: float = math.inf


def joined(id, pairs):
    person = {id}
    while more := {other for pair in pairs if pair & person for other in pair} - person:
        person |= more
    return person


def reference_links(aliases, most_ids):
    """The links, and how many aliases end in each count."""
    links, shared, seen, fates = [], [], set(), Counter()
    for time, *ids in sorted(aliases, key=lambda alias: (alias[0], sorted(map(rank, alias[1:])))):
        pair = frozenset(ids)
        if len(pair) == 1 or (pair, time // WEEK_MS) in seen:
            fates["duplicate_aliases"] += 1
            continue
        seen.add((pair, time // WEEK_MS))
        if any(id in pair and recent(since, time) for id, since in shared):
            fates["refused_aliases"] += 1
            continue
        in_force = [link for link in links if link.cut_ms == math.inf and recent(link.last_ms, time)]
        pairs = {pair, *(link.ids for link in in_force)}
        if len(crowd := joined(ids[0], pairs)) > most_ids:
            hub = max(crowd, key=lambda id: (sum(id in each for each in pairs), -rank(id)))
            shared.append((hub, time))
            pairs = {each for each in pairs if hub not in each}
            for link in links:
                link.cut_ms = min(link.cut_ms, time) if hub in link.ids else link.cut_ms
        accepted = pair in pairs and len(joined(ids[0], pairs)) <= most_ids
        fates["aliases" if accepted else "refused_aliases"] += 1
        if accepted and (renewed := [link for link in in_force if link.ids == pair]):
            renewed[0].last_ms = time
        elif accepted:
            links.append(Link(pair, time, time))
    return links, fates


def identity(conversion):
    value = conversion["value"]
    if conversion["id"]:
        return conversion["metric"], conversion["id"], value is None, min(value or 0, 0)
    return conversion["metric"], conversion["time"], value


def is_refund(conversion):
    return (conversion["value"] or 0) < 0


def without_copies(conversions):
    first = {}
    for each in conversions:
        first.setdefault(identity(each), each)
    return list(first.values())


def is_resent(conversion, earlier, window):
    """A copy under the same id counts for nothing, wherever its original lies."""
    same = (identity(earlier), earlier["visitor"]) == (identity(conversion), conversion["visitor"])
    near = conversion["time"] - earlier["time"] <= window and earlier["experiment"] in (None, conversion["experiment"])
    return same and near and (conversion["id"] or conversion["value"] is not None)


def order_of(refund, orders):
    orders = [order for order in without_copies(orders) if not is_refund(order)]
    named = [order for order in orders if refund["id"] and order["id"] == refund["id"] and order["value"] is not None]
    earlier = [order for order in orders if order["time"] <= refund["time"]]
    return named[0] if named else earlier[-1] if earlier else None


def reference_outcomes(name, impressions, conversions, links, window, skew, remembered=("purchase",)):
    """For one experiment, each trial's time and the conversions that count for it."""
    conversions = [each for each in conversions if each["experiment"] in (None, name)]
    conversions.sort(key=lambda each: (each["time"], each["experiment"] is not None, rank(each["visitor"])))
    conversions = [
        each
        for place, each in enumerate(conversions)
        if each["metric"] in remembered or not any(is_resent(each, earlier, window) for earlier in conversions[:place])
    ]
    trials, ends = [], {}
    for time, id in sorted(impressions, key=lambda shown: (shown[0], rank(shown[1]))):
        if time <= ends.get(id, -1):
            continue
        end = time + window
        person = joined(id, [k.ids for k in links if k.first_ms <= end < k.cut_ms and recent(k.last_ms, time)])
        theirs = [each for each in conversions if each["visitor"] in person and each["time"] <= end]
        within = [each for each in theirs if each["time"] >= max(time - skew, ends.get(each["visitor"], -1) + 1)]
        counted = []
        for each in without_copies(within):
            orders = [
                order
                for order in theirs
                if order["metric"] == each["metric"] in remembered
                and (order["id"] or order["value"] is not None)
                and recent(order["time"], each["time"])
            ]
            if each in orders and each not in without_copies(orders):
                continue
            if is_refund(each) and (order := order_of(each, orders)) and order not in within:
                continue
            counted.append(each)
        trials.append((time, counted))
        ends |= dict.fromkeys(person, end)
    return trials
