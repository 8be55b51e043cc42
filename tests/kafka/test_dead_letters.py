"""`dead-letters`, on letters that the reader and the writer made."""

from confluent_kafka import Producer

from stream.kafka.dead_letters import DeadLetters
from stream.kafka.log import Log
from stream.kafka.writer import Writer
from tests.support.events import experiment, impression, reader_of
from tests.support.serving import Topics

SECRET = "ann@example.com"


def test_it_suggests_a_name_amid_a_flood_and_shows_no_record_unless_asked(site):
    settings = site.settings
    records = [impression(n, visitor=SECRET, layout={"title": f"urgent{n}", "image": "none"}) for n in range(300)]
    records += [impression(SECRET, 5), impression("a", visitor=[SECRET]), SECRET.encode()]
    topics = Topics(settings).create(settings.impressions, settings.dead_letters, partitions=1)
    producer = Producer(topics.config)
    for record in records:
        producer.produce(settings.impressions, record, SECRET)
    assert producer.flush(30) == 0
    with Log(settings, settings.impressions) as log:
        messages = list(log.to_end())
    letters, writer = DeadLetters(settings, 1 << 20), Writer(settings, lambda: False)
    for place, error in sorted(reader_of(experiment()).impressions(records, None)[1].rejected.items()):
        letters.add(messages[place], error.reason, str(error))
    writer.begin()
    letters.write(writer)
    writer.commit()
    writer.close()

    text, summary = site.run("dead-letters").stdout, site.json("dead-letters")
    assert text.count("did you mean 'urgent'?") == 3
    assert summary["total"] == 303
    assert SECRET not in text + str(summary)
    assert site.run("dead-letters", "--show-records").stdout.count(SECRET) == 6
