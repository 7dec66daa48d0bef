import static com.mongodb.client.model.Filters.eq;
import static org.junit.jupiter.api.Assertions.assertEquals;

import com.mongodb.ConnectionString;
import com.mongodb.client.MongoClients;
import com.mongodb.client.model.Aggregates;
import com.mongodb.client.model.Sorts;
import java.time.Instant;
import java.util.ArrayList;
import java.util.List;
import org.bson.Document;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.condition.EnabledIfEnvironmentVariable;

/** ../secondaries/read says what is stored. */
@EnabledIfEnvironmentVariable(named = "SECONDARY_URI", matches = ".+")
class SecondaryTest {
  @Test
  @Timeout(value = 60, threadMode = Timeout.ThreadMode.SEPARATE_THREAD)
  void cursorSessionAndStreamWorkOnASecondary() {
    var uri = new ConnectionString(System.getenv("SECONDARY_URI") + "&w=1");
    try (var client = MongoClients.create(uri);
        var session = client.startSession()) {
      var events = client.getDatabase(uri.getDatabase()).getCollection("events");
      var changes = events.watch(List.of(Aggregates.match(eq("documentKey._id", "java")))).cursor();
      var found = events.find(eq("n", 0)).sort(Sorts.descending("_id")).batchSize(1);
      assertEquals(
          List.of(3, 2, 1, 0), found.map(event -> event.getInteger("_id")).into(new ArrayList<>()));

      events.insertOne(session, new Document("_id", "java").append("ts", Instant.now()));
      assertEquals(1, events.countDocuments(session, eq("java")));
      assertEquals("events", changes.next().getNamespace().getCollectionName());
    }
  }
}
