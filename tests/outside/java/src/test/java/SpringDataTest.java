import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;

import com.mongodb.client.MongoClients;
import java.time.Duration;
import java.time.Instant;
import java.util.List;
import java.util.Optional;
import org.junit.jupiter.api.Test;
import org.springframework.dao.DuplicateKeyException;
import org.springframework.dao.OptimisticLockingFailureException;
import org.springframework.data.annotation.Id;
import org.springframework.data.annotation.Version;
import org.springframework.data.domain.Page;
import org.springframework.data.domain.PageRequest;
import org.springframework.data.domain.Pageable;
import org.springframework.data.domain.Sort;
import org.springframework.data.mongodb.core.MongoTemplate;
import org.springframework.data.mongodb.core.index.IndexResolver;
import org.springframework.data.mongodb.core.index.Indexed;
import org.springframework.data.mongodb.core.mapping.Document;
import org.springframework.data.mongodb.repository.Aggregation;
import org.springframework.data.mongodb.repository.MongoRepository;
import org.springframework.data.mongodb.repository.support.MongoRepositoryFactory;

class SpringDataTest {
  @Document("events")
  public record Event(
      @Id String id,
      @Indexed(expireAfter = "30d") Instant ts,
      @Indexed(unique = true) String key,
      String user,
      @Version Long version) {
    static Event daysAgo(int days) {
      var time = Instant.now().minus(Duration.ofDays(days));
      return new Event(null, time, "k" + days, days % 2 == 0 ? "ann" : "bob", null);
    }

    Event touched() {
      return new Event(id, Instant.now(), key, user, version);
    }
  }

  public record Tally(@Id String user, int events) {}

  public interface Events extends MongoRepository<Event, String> {
    Optional<Event> findByKey(String key);

    Page<Event> findByUser(String user, Pageable page);

    long deleteByTsBefore(Instant time);

    @Aggregation({"{$group: {_id: '$user', events: {$sum: 1}}}", "{$sort: {_id: 1}}"})
    List<Tally> tally();
  }

  @Test
  void repositoryWorksAcrossPeriods() {
    try (var client = MongoClients.create(System.getenv("MONGODB_URI"))) {
      var template = new MongoTemplate(client, "spring");
      var indexes = template.indexOps(Event.class);
      IndexResolver.create(template.getConverter().getMappingContext())
          .resolveIndexFor(Event.class)
          .forEach(indexes::createIndex);
      var events = new MongoRepositoryFactory(template).getRepository(Events.class);

      for (var days : List.of(40, 8, 7, 6, 5, 4, 3, 2, 1)) {
        events.save(Event.daysAgo(days));
      }
      assertEquals(Optional.empty(), events.findByKey("k40"));
      assertEquals(List.of(new Tally("ann", 4), new Tally("bob", 4)), events.tally());
      assertThrows(DuplicateKeyException.class, () -> events.save(Event.daysAgo(8)));

      var old = events.findByKey("k8").orElseThrow();
      assertEquals(old.version() + 1, events.save(old.touched()).version());
      assertThrows(OptimisticLockingFailureException.class, () -> events.save(old.touched()));

      var page = events.findByUser("ann", PageRequest.of(0, 3, Sort.by("ts").descending()));
      assertEquals(List.of("k8", "k2", "k4"), page.map(Event::key).toList());
      assertEquals(4, page.getTotalElements());
      assertEquals(3, events.deleteByTsBefore(Instant.now().minus(Duration.ofHours(108))));

      var expiries = indexes.getIndexInfo().stream().flatMap(i -> i.getExpireAfter().stream());
      assertEquals(List.of(Duration.ofDays(30)), expiries.toList());
    }
  }
}
