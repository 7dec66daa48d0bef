import static com.mongodb.client.model.Filters.eq;
import static com.mongodb.client.model.Updates.set;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.mongodb.client.MongoClients;
import com.mongodb.client.MongoCollection;
import io.debezium.engine.ChangeEvent;
import io.debezium.engine.DebeziumEngine;
import io.debezium.engine.format.Json;
import java.io.IOException;
import java.nio.file.Path;
import java.time.Instant;
import java.util.ArrayList;
import java.util.Date;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.concurrent.ConcurrentHashMap;
import java.util.function.BooleanSupplier;
import org.bson.Document;
import org.bson.types.ObjectId;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.io.TempDir;

class MirrorTest {
  private static final Date TOMORROW = Date.from(Instant.now().plusSeconds(86_400));

  private final Map<Object, Document> mirror = new ConcurrentHashMap<>();
  private final List<Object> expiring = new ArrayList<>();
  private final Map<Object, Integer> deletes = new ConcurrentHashMap<>();
  private volatile Throwable failure;
  @TempDir Path directory;

  /** A running engine. It keeps its offsets in a file, as one that is restarted must. */
  private final class Connector {
    private final DebeziumEngine<ChangeEvent<String, String>> engine;
    private final Thread thread;

    Connector(String uri) {
      var config = new Properties();
      config.putAll(
          Map.of(
              "name", "mirror",
              "connector.class", "io.debezium.connector.mongodb.MongoDbConnector",
              "mongodb.connection.string", uri,
              "topic.prefix", "mirror",
              "collection.include.list", "mirrored.events",
              "tombstones.on.delete", "false",
              "converter.schemas.enable", "false",
              "offset.storage.file.filename", directory.resolve("offsets").toString(),
              "offset.flush.interval.ms", "0"));
      engine =
          DebeziumEngine.create(Json.class)
              .using(config)
              .using((succeeded, message, error) -> failure = error == null ? failure : error)
              .notifying(MirrorTest.this::apply)
              .build();
      thread = new Thread(engine);
      thread.start();
    }

    void stop() throws IOException, InterruptedException {
      engine.close();
      thread.join();
    }
  }

  private void apply(ChangeEvent<String, String> event) {
    var id = Document.parse("{id: " + Document.parse(event.key()).getString("id") + "}").get("id");
    var change = Document.parse(event.value());
    if (change.getString("op").equals("d")) {
      mirror.remove(id);
      deletes.merge(id, 1, Integer::sum);
    } else if (change.getString("after") != null) {
      mirror.put(id, Document.parse(change.getString("after")));
    }
  }

  private void await(String what, BooleanSupplier condition) throws InterruptedException {
    var deadline = Instant.now().plusSeconds(90);
    while (!condition.getAsBoolean()) {
      assertNull(failure);
      assertTrue(Instant.now().isBefore(deadline), "waited in vain until " + what);
      Thread.sleep(100);
    }
  }

  /** For some seconds, writes documents that expire, and a few that are extended or undated. */
  private void write(MongoCollection<Document> events, int rounds) throws InterruptedException {
    for (var round = 0; round < rounds; round++) {
      var batch = new ArrayList<Document>();
      for (var n = 0; n < 50; n++) {
        batch.add(new Document("_id", new ObjectId()).append("ts", new Date()).append("n", n));
      }
      events.insertMany(batch);
      events.insertOne(new Document("undated", round));
      var extended = eq("_id", batch.get(0).get("_id"));
      var isExtended = events.updateOne(extended, set("ts", TOMORROW)).getMatchedCount() == 1;
      batch.stream().skip(isExtended ? 1 : 0).forEach(event -> expiring.add(event.get("_id")));
      Thread.sleep(250);
    }
  }

  private static Map<Object, Document> contents(MongoCollection<Document> events) {
    var contents = new HashMap<Object, Document>();
    events.find().forEach(event -> contents.put(event.get("_id"), event));
    return contents;
  }

  @Test
  @Timeout(value = 200, threadMode = Timeout.ThreadMode.SEPARATE_THREAD)
  void mirrorEndsEqualToTheCollection() throws Exception {
    try (var client = MongoClients.create(System.getenv("SECOND_URI"))) {
      var events = client.getDatabase("mirrored").getCollection("events");
      events.createIndex(new Document("ts", 1));
      events.insertOne(new Document("_id", "from the snapshot"));
      var connector = new Connector(System.getenv("FIRST_URI"));
      await("the snapshot has come", () -> mirror.containsKey("from the snapshot"));

      events.insertOne(new Document("_id", "reused").append("ts", new Date()));
      write(events, 20);
      await("expiry has begun to show", () -> deletes.size() > 100);
      connector.stop();
      ProcessHandle.of(Long.parseLong(System.getenv("FIRST_PID"))).orElseThrow().destroy();

      // Periods come and go while the connector is away.
      write(events, 40);
      events.insertOne(new Document("_id", "reused").append("ts", TOMORROW));
      connector = new Connector(System.getenv("SECOND_URI"));
      write(events, 10);

      await("all have their delete event", () -> deletes.keySet().containsAll(expiring));
      events.insertOne(new Document("_id", "last"));
      await("the last insert has come", () -> mirror.containsKey("last"));
      connector.stop();

      assertEquals(contents(events), mirror);
      assertTrue(mirror.containsKey("reused") && deletes.containsKey("reused"));
      assertEquals(expiring.size() + 1, deletes.size());
    }
  }
}
