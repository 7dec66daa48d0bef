import static com.mongodb.client.model.Filters.eq;
import static com.mongodb.client.model.Filters.lt;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;

import com.mongodb.MongoWriteException;
import com.mongodb.client.MongoClients;
import com.mongodb.client.model.IndexOptions;
import com.mongodb.client.model.Indexes;
import com.mongodb.client.model.Sorts;
import com.mongodb.client.model.Updates;
import java.time.Duration;
import java.time.Instant;
import java.util.ArrayList;
import java.util.List;
import java.util.stream.IntStream;
import org.bson.Document;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;

class DriverTest {
  private static Document event(int id, int daysAgo) {
    var time = Instant.now().minus(Duration.ofDays(daysAgo));
    return new Document("_id", id).append("ts", time).append("key", "k" + id);
  }

  @Test
  @Timeout(value = 60, threadMode = Timeout.ThreadMode.SEPARATE_THREAD)
  void cursorStreamAndWritesCrossARoll() {
    try (var client = MongoClients.create(System.getenv("MONGODB_URI"));
        var session = client.startSession()) {
      var events = client.getDatabase("java").getCollection("events");
      events.createIndex(Indexes.ascending("key"), new IndexOptions().unique(true));
      events.insertMany(IntStream.range(0, 6).mapToObj(id -> event(id, 6 - id)).toList());

      var cursor = events.find(lt("_id", 6)).sort(Sorts.descending("key")).batchSize(2).cursor();
      var changes = events.watch().cursor();
      events.insertOne(event(6, 0));
      var ids = new ArrayList<Integer>();
      cursor.forEachRemaining(event -> ids.add(event.getInteger("_id")));
      assertEquals(List.of(5, 4, 3, 2, 1, 0), ids);

      var twin = event(100, 0).append("key", "k0");
      assertEquals(
          11000, assertThrows(MongoWriteException.class, () -> events.insertOne(twin)).getCode());

      assertEquals(1, events.updateOne(eq(0), Updates.currentDate("ts")).getModifiedCount());
      var newestFirst = Sorts.orderBy(Sorts.descending("ts"), Sorts.ascending("_id"));
      assertEquals(0, events.find().sort(newestFirst).first().getInteger("_id"));

      session.withTransaction(
          () -> {
            events.deleteOne(session, eq(1));
            return events.insertOne(session, event(7, 0));
          });
      assertEquals(7, events.countDocuments());

      for (var expected :
          List.of("insert events 6", "update events 0", "delete events 1", "insert events 7")) {
        var change = changes.next();
        var collection = change.getNamespace().getCollectionName();
        var id = change.getDocumentKey().getInt32("_id").getValue();
        assertEquals(expected, change.getOperationTypeString() + " " + collection + " " + id);
      }
    }
  }
}
