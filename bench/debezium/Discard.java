import io.debezium.embedded.Connect;
import io.debezium.engine.DebeziumEngine;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Properties;

/**
 * Discard PORT FOLDER COUNT: discards COUNT changes of bench.orders, and writes the seconds that all
 * but the first tenth took to FOLDER/seconds. With a COUNT of 0, only records schema and position.
 */
public class Discard {
  static long seen;
  static long warm;

  public static void main(String[] arguments) throws Exception {
    Path folder = Path.of(arguments[1]);
    long count = Long.parseLong(arguments[2]);
    Properties settings = new Properties();
    String[] pairs = {
      "name", "bench",
      "connector.class", "io.debezium.connector.mysql.MySqlConnector",
      "database.hostname", "127.0.0.1",
      "database.port", arguments[0],
      "database.user", "root",
      "database.password", "",
      "database.ssl.mode", "disabled",
      "database.server.id", "77",
      "topic.prefix", "bench",
      "table.include.list", "bench.orders",
      "snapshot.mode", "no_data",
      "include.schema.changes", "false",
      "tombstones.on.delete", "false",
      "max.batch.size", "8192",
      "max.queue.size", "32768",
      "poll.interval.ms", "10",
      "heartbeat.interval.ms", count == 0 ? "100" : "0",
      "offset.flush.interval.ms", "100",
      "offset.storage", "org.apache.kafka.connect.storage.FileOffsetBackingStore",
      "offset.storage.file.filename", folder.resolve("offsets").toString(),
      "schema.history.internal", "io.debezium.storage.file.history.FileSchemaHistory",
      "schema.history.internal.file.filename", folder.resolve("history").toString(),
    };
    for (int index = 0; index < pairs.length; index += 2) {
      settings.setProperty(pairs[index], pairs[index + 1]);
    }
    var engine = DebeziumEngine.create(Connect.class).using(settings).notifying((events, committer) -> {
      if (count == 0) {
        for (var event : events) {
          committer.markProcessed(event);
        }
        committer.markBatchFinished();
        return;
      }
      for (var event : events) {
        if (event.destination().endsWith(".orders") && ++seen == count / 10) {
          warm = System.nanoTime();
        }
      }
      if (seen >= count) {
        try {
          Files.writeString(folder.resolve("seconds"), "" + (System.nanoTime() - warm) / 1e9);
        } catch (java.io.IOException error) {
          error.printStackTrace();
        }
        Runtime.getRuntime().halt(0);
      }
    }).build();
    new Thread(engine).start();
    Thread.sleep(count == 0 ? 12_000 : 600_000);
    engine.close();
    Runtime.getRuntime().halt(count == 0 ? 0 : 1);
  }
}
