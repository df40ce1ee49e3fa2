import io.debezium.engine.DebeziumEngine;
import io.debezium.engine.format.Json;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.util.Properties;

/** Emit KEY=VALUE...: prints each value that Debezium emits under those settings on a line. */
public class Emit {
  public static void main(String[] arguments) {
    Properties settings = new Properties();
    for (String pair : arguments) {
      settings.setProperty(pair.split("=", 2)[0], pair.split("=", 2)[1]);
    }
    PrintStream out = new PrintStream(System.out, true, StandardCharsets.UTF_8);
    DebeziumEngine.create(Json.class).using(settings).notifying(event -> out.println(event.value()))
        .using((hasSucceeded, message, error) -> {
          System.err.println(message);
          Runtime.getRuntime().halt(1);
        }).build().run();
  }
}
