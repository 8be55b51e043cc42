import java.time.Duration;
import org.apache.flink.api.common.eventtime.WatermarkStrategy;
import org.apache.flink.api.common.serialization.AbstractDeserializationSchema;
import org.apache.flink.connector.kafka.source.KafkaSource;
import org.apache.flink.streaming.api.datastream.KeyedStream;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.streaming.api.functions.co.ProcessJoinFunction;
import org.apache.flink.streaming.api.functions.sink.v2.DiscardingSink;
import org.apache.flink.util.Collector;

/** Flink doing only its interval join, which is an inner one, with its state on the heap and no checkpoints. */
public class FlinkJoin {
    public static void main(String[] arguments) throws Exception {
        var flink = StreamExecutionEnvironment.createLocalEnvironment(1);
        flink.getConfig().enableObjectReuse();
        read(flink, "impressions").intervalJoin(read(flink, "conversions"))
            .between(Duration.ofMinutes(-1), Duration.ofMinutes(30))
            .process(new ProcessJoinFunction<Event, Event, byte[]>() {
                @Override
                public void processElement(Event shown, Event done, Context context, Collector<byte[]> out) {
                    Event.joined++;
                    out.collect(shown.codes);
                }
            })
            .sinkTo(new DiscardingSink<>());
        flink.execute();
    }

    static KeyedStream<Event, String> read(StreamExecutionEnvironment flink, String topic) {
        var source = KafkaSource.<Event>builder()
            .setBootstrapServers(System.getenv("MVT_BOOTSTRAP_SERVERS"))
            .setTopics(System.getenv("MVT_TOPIC_PREFIX") + "." + topic)
            .setProperty("max.poll.records", "5000")
            .setProperty("register.consumer.metrics", "false")
            .setValueOnlyDeserializer(new AbstractDeserializationSchema<Event>() {
                @Override
                public Event deserialize(byte[] value) {
                    return Event.read(value);
                }
            })
            .build();
        var watermarks = WatermarkStrategy.<Event>forBoundedOutOfOrderness(Duration.ofMinutes(1))
            .withTimestampAssigner((event, previous) -> event.time);
        return flink.fromSource(source, watermarks, topic).keyBy(event -> event.id);
    }
}
