import io.debezium.embedded.Connect;
import io.debezium.engine.ChangeEvent;
import io.debezium.engine.DebeziumEngine;
import io.debezium.engine.format.Json;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.Set;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.StringSerializer;

/**
 * Follow mysql|postgres PORT FOLDER COUNT [BROKER]: discards COUNT changes of the orders, or sends them
 * to the topic `debezium`, and writes the seconds that all but the first tenth took to FOLDER/seconds.
 * With a COUNT of 0, only records schema and position.
 */
public class Follow {
  static long count;
  static long seen;
  static long warm;
  static Path folder;
  static KafkaProducer<String, String> producer;

  public static void main(String[] arguments) throws Exception {
    folder = Path.of(arguments[2]);
    count = Long.parseLong(arguments[3]);
    Properties settings = new Properties();
    String[] mysql = {
      "connector.class", "io.debezium.connector.mysql.MySqlConnector",
      "database.user", "root",
      "database.ssl.mode", "disabled",
      "database.server.id", "77",
      "table.include.list", "bench.orders",
    };
    String[] postgres = {
      "connector.class", "io.debezium.connector.postgresql.PostgresConnector",
      "database.user", "postgres",
      "database.dbname", "postgres",
      "database.sslmode", "disable",
      "plugin.name", "pgoutput",
      "publication.name", "peers",
      "table.include.list", "public.orders",
    };
    String[] common = {
      "name", "bench",
      "database.hostname", "127.0.0.1",
      "database.port", arguments[1],
      "database.password", "",
      "topic.prefix", "bench",
      "snapshot.mode", "no_data",
      "include.schema.changes", "false",
      "tombstones.on.delete", "false",
      "converter.schemas.enable", "false",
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
    for (String[] pairs : List.of(common, arguments[0].equals("mysql") ? mysql : postgres)) {
      for (int index = 0; index < pairs.length; index += 2) {
        settings.setProperty(pairs[index], pairs[index + 1]);
      }
    }
    if (arguments.length > 4) {
      Admin.create(Map.of("bootstrap.servers", arguments[4]))
          .createTopics(Set.of(new NewTopic("debezium", 1, (short) 1))).all().get();
      Map<String, Object> tuning = Map.of("bootstrap.servers", arguments[4], "batch.size", 1 << 19, "linger.ms", 10);
      producer = new KafkaProducer<>(tuning, new StringSerializer(), new StringSerializer());
    }
    DebeziumEngine<?> engine = producer == null
        ? DebeziumEngine.create(Connect.class).using(settings).notifying(Follow::take).build()
        : DebeziumEngine.create(Json.class).using(settings).notifying(Follow::take).build();
    new Thread(engine).start();
    Thread.sleep(count == 0 ? 12_000 : 600_000);
    engine.close();
    Runtime.getRuntime().halt(count == 0 ? 0 : 1);
  }

  // Timed runs store no position, so that each takes the same changes.
  static <T> void take(List<ChangeEvent<T, T>> events, DebeziumEngine.RecordCommitter<ChangeEvent<T, T>> committer)
      throws InterruptedException {
    if (count == 0) {
      for (var event : events) {
        committer.markProcessed(event);
      }
      committer.markBatchFinished();
      return;
    }
    for (var event : events) {
      if (!event.destination().endsWith(".orders")) {
        continue;
      }
      if (producer != null) {
        producer.send(new ProducerRecord<>("debezium", (String) event.key(), (String) event.value()));
      }
      if (++seen == count / 10) {
        warm = System.nanoTime();
      }
    }
    if (seen >= count) {
      if (producer != null) {
        producer.flush();
      }
      try {
        Files.writeString(folder.resolve("seconds"), "" + (System.nanoTime() - warm) / 1e9);
      } catch (java.io.IOException error) {
        error.printStackTrace();
      }
      Runtime.getRuntime().halt(0);
    }
  }
}
