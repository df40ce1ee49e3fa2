import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Gives topics with `cloud` in their name the least `segment.bytes` of Confluent Cloud. */
public class CloudPolicy implements CreateTopicPolicy {
    private static final long LEAST_SEGMENT_BYTES = 52_428_800;

    @Override
    public void validate(RequestMetadata request) {
        String bytes = request.configs().get("segment.bytes");
        if (request.topic().contains("cloud") && bytes != null && Long.parseLong(bytes) < LEAST_SEGMENT_BYTES) {
            throw new PolicyViolationException("segment.bytes is below " + LEAST_SEGMENT_BYTES);
        }
    }

    @Override
    public void configure(Map<String, ?> settings) {}

    @Override
    public void close() {}
}
