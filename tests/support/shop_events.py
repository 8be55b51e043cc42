"""Events as Segment and Snowplow write them, and a topic of the shop's own to hold them."""

import json
import uuid
from datetime import UTC, datetime
from pathlib import Path

from confluent_kafka import Message
from confluent_kafka.admin import NewTopic

from tests.support.processes import until
from tests.support.traffic import admin

EXAMPLES = Path(__file__).parents[2] / "deploy" / "sources"
_BROWSER = "Mozilla/5.0 (Macintosh; Intel Mac OS X 10_15_7) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140"


def iso(time_ms):
    return datetime.fromtimestamp(time_ms / 1000, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def segment(kind, time_ms, anonymous=None, user=None, **properties):
    """`kind` is a type such as "identify", or a track event's name. It takes about 2 KB."""
    url = "https://shop.example/collections/autumn/products/waxed-jacket?utm_source=newsletter&utm_medium=email"
    page = {"path": "/collections/autumn", "referrer": "https://search.example/", "title": "Waxed jacket", "url": url}
    products = [
        {"product_id": f"p{n}", "sku": f"WJ-{n}", "name": "Waxed jacket", "price": 19.99, "quantity": 1, "url": url}
        for n in range(5)
    ]
    event = {
        **({"type": kind} if kind.islower() else {"type": "track", "event": kind}),
        "messageId": str(uuid.uuid4()),
        "anonymousId": anonymous,
        "userId": user,
        "channel": "browser",
        "context": {
            "ip": "203.0.113.7",
            "library": {"name": "analytics.js", "version": "next-1.80.0"},
            "locale": "en-GB",
            "page": page,
            "campaign": {"name": "autumn", "source": "newsletter", "medium": "email"},
            "screen": {"width": 1440, "height": 900},
            "userAgent": _BROWSER,
        },
        "integrations": {"All": True},
        "properties": {"currency": "GBP", "products": products, **properties},
        **dict.fromkeys(("timestamp", "originalTimestamp", "sentAt", "receivedAt"), iso(time_ms)),
    }
    return json.dumps(event).encode()


def record(value, offset=0, timestamp=1_798_859_100_000, headers=None):
    """A record as a consumer would hand it over."""
    value = json.dumps(value).encode() if isinstance(value, dict) else value
    return Message("shop.events", 0, offset, value=value, headers=headers, timestamp=(1, timestamp))


def create_source(site, suffix="shop", partitions=3, replicas=1):
    """With Kafka's default settings, and so with CreateTime."""
    name, client = f"{site.settings.group}-{suffix}", admin(site)
    client.create_topics([NewTopic(name, partitions, replicas)])[name].result()
    until(lambda: len(client.list_topics(name, 30).topics[name].partitions) == partitions)
    return name


def example_file(site, topic):
    """The shipped file for Segment, with only the topic's name changed."""
    path = site.folder / "segment.toml"
    path.write_text((EXAMPLES / "segment.toml").read_text().replace("shop.events", topic))
    return path
