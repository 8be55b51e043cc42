import java.time.Duration;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Consumed;
import org.apache.kafka.streams.kstream.JoinWindows;
import org.apache.kafka.streams.kstream.KStream;
import org.apache.kafka.streams.kstream.StreamJoined;
import org.apache.kafka.streams.state.BuiltInDslStoreSuppliers;

/** Kafka Streams doing only the windowed join, with no changelog. Arguments: state folder, left or inner, memory or RocksDB. */
public class StreamsJoin {
    public static void main(String[] arguments) {
        String prefix = System.getenv("MVT_TOPIC_PREFIX");
        var config = new Properties();
        config.put("bootstrap.servers", System.getenv("MVT_BOOTSTRAP_SERVERS"));
        config.put("application.id", prefix + "-streams-" + arguments[1] + arguments[2]);
        config.put("state.dir", arguments[0]);
        config.put("max.poll.records", "5000");

        var builder = new StreamsBuilder();
        var shown = read(builder, prefix + ".impressions");
        var done = read(builder, prefix + ".conversions");
        var windows = JoinWindows.ofTimeDifferenceAndGrace(Duration.ofMinutes(30), Duration.ofMinutes(1))
            .before(Duration.ofMinutes(1));
        var stores = StreamJoined.with(Serdes.ByteArray(), Serdes.ByteArray(), Serdes.ByteArray())
            .withDslStoreSuppliers(arguments[2].equals("memory") ? BuiltInDslStoreSuppliers.IN_MEMORY : BuiltInDslStoreSuppliers.ROCKS_DB)
            .withLoggingDisabled();
        KStream<byte[], Boolean> trials = arguments[1].equals("left")
            ? shown.leftJoin(done, (codes, conversion) -> conversion != null, windows, stores)
            : shown.join(done, (codes, conversion) -> true, windows, stores);
        trials.foreach((key, converted) -> Event.joined += converted ? 1 : 0);
        new KafkaStreams(builder.build(), config).start();
    }

    static KStream<byte[], byte[]> read(StreamsBuilder builder, String topic) {
        var events = Serdes.<Event>serdeFrom((name, event) -> event.codes, (name, value) -> Event.read(value));
        var consumed = Consumed.with(Serdes.ByteArray(), events)
            .withTimestampExtractor((record, previous) -> ((Event) record.value()).time);
        return builder.stream(topic, consumed).mapValues(event -> event.codes);
    }
}
