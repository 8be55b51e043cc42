import com.fasterxml.jackson.core.JsonFactory;
import com.fasterxml.jackson.core.JsonToken;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.UncheckedIOException;

/** What a join needs of a record, read in one pass. It also times the run, since every record goes through it. */
public class Event {
    static final JsonFactory JSON = new JsonFactory();
    static final long WARM = Long.getLong("warm"); // records for the JIT compiler, which are not timed
    static final long TIMED = Long.getLong("records");
    static final boolean BY_VISITOR = Boolean.getBoolean("byVisitor");
    static long seen, joined, cpu, wall;

    public String id; // the impression's, or the visitor's
    public long time;
    public byte[] codes; // a byte for each variant and context value

    static Event read(byte[] value) {
        var event = new Event();
        var codes = new ByteArrayOutputStream(16);
        try (var parser = JSON.createParser(value)) {
            parser.nextToken();
            for (String name; (name = parser.nextFieldName()) != null; ) {
                if (parser.nextToken() == JsonToken.START_OBJECT) {
                    while (parser.nextFieldName() != null) {
                        parser.nextToken();
                        codes.write(parser.getText().hashCode());
                    }
                } else if (BY_VISITOR ? name.equals("visitor") : name.equals("id") || name.equals("impression")) {
                    event.id = parser.getText();
                } else if (name.equals("time")) {
                    event.time = parser.getLongValue();
                }
            }
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
        event.codes = codes.toByteArray();
        count();
        return event;
    }

    static synchronized void count() {
        if (++seen != WARM && seen != WARM + TIMED) {
            return;
        }
        cpu = ProcessHandle.current().info().totalCpuDuration().orElseThrow().toNanos() - cpu;
        wall = System.nanoTime() - wall;
        if (seen > WARM) {
            String form = "{\"records\": %d, \"joined\": %d, \"cpu\": %de-9, \"wall\": %de-9}%n";
            System.out.printf(form, TIMED, joined, cpu, wall);
            Runtime.getRuntime().halt(0);
        }
    }
}
