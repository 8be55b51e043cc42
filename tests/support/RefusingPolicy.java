import java.util.Map;
import java.util.Set;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Refuses what managed services refuse. The start of a topic's name chooses the rules. */
public class RefusingPolicy implements CreateTopicPolicy {
    static final Set<String> NEEDED = Set.of("cleanup.policy", "message.timestamp.type", "retention.ms", "retention.bytes");

    public void validate(RequestMetadata request) {
        Map<String, String> config = request.configs();
        if (request.topic().startsWith("bare")) {
            require(NEEDED.containsAll(config.keySet()), "only " + NEEDED + " may be set");
        } else if (request.topic().startsWith("capped")) {
            require("2".equals(config.get("min.insync.replicas")), "min.insync.replicas must be given as 2");
            require(!config.containsKey("segment.ms"), "segment.ms may not be set");
            require(Long.parseLong(config.getOrDefault("segment.bytes", "52428800")) >= 52428800, "segments too small");
            require(Long.parseLong(config.getOrDefault("max.message.bytes", "0")) <= 8388608, "records too large");
        } else if (request.topic().startsWith("expiring")) {
            require(!"-1".equals(config.get("retention.ms")), "retention is at most 90 days");
        }
    }

    static void require(boolean rule, String message) {
        if (!rule) throw new PolicyViolationException(message);
    }

    public void configure(Map<String, ?> config) {}

    public void close() {}
}
