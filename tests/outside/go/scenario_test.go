package scenario

import (
	"context"
	"fmt"
	"os"
	"reflect"
	"testing"
	"time"

	"go.mongodb.org/mongo-driver/v2/bson"
	"go.mongodb.org/mongo-driver/v2/mongo"
	"go.mongodb.org/mongo-driver/v2/mongo/options"
)

type event struct {
	ID   int       `bson:"_id"`
	Time time.Time `bson:"ts"`
	Key  string    `bson:"key"`
}

type change struct {
	OperationType string                `bson:"operationType"`
	DocumentKey   event                 `bson:"documentKey"`
	Namespace     struct{ Coll string } `bson:"ns"`
}

func newEvent(id, daysAgo int) event {
	return event{id, time.Now().UTC().AddDate(0, 0, -daysAgo), fmt.Sprint("k", id)}
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func equal(t *testing.T, got, want any) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("got %v, want %v", got, want)
	}
}

func TestCursorStreamAndWritesCrossARoll(t *testing.T) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	client := must(mongo.Connect(options.Client().ApplyURI(os.Getenv("MONGODB_URI"))))
	defer client.Disconnect(ctx)
	events := client.Database("go").Collection("events")
	unique := mongo.IndexModel{Keys: bson.M{"key": 1}, Options: options.Index().SetUnique(true)}
	must(events.Indexes().CreateOne(ctx, unique))
	var history []event
	for id := range 6 {
		history = append(history, newEvent(id, 6-id))
	}
	must(events.InsertMany(ctx, history))

	byKey := options.Find().SetSort(bson.M{"key": -1}).SetBatchSize(2)
	cursor := must(events.Find(ctx, bson.M{"_id": bson.M{"$lt": 6}}, byKey))
	changes := must(events.Watch(ctx, mongo.Pipeline{}))
	must(events.InsertOne(ctx, newEvent(6, 0)))
	var found []event
	check(cursor.All(ctx, &found))
	var ids []int
	for _, event := range found {
		ids = append(ids, event.ID)
	}
	equal(t, ids, []int{5, 4, 3, 2, 1, 0})

	_, err := events.InsertOne(ctx, event{100, time.Now(), "k0"})
	equal(t, mongo.IsDuplicateKeyError(err), true)

	touch := bson.M{"$currentDate": bson.M{"ts": true}}
	equal(t, must(events.UpdateByID(ctx, 0, touch)).ModifiedCount, int64(1))
	var latest event
	newestFirst := options.FindOne().SetSort(bson.D{{Key: "ts", Value: -1}, {Key: "_id", Value: 1}})
	check(events.FindOne(ctx, bson.M{}, newestFirst).Decode(&latest))
	equal(t, latest.ID, 0)

	session := must(client.StartSession())
	defer session.EndSession(ctx)
	must(session.WithTransaction(ctx, func(ctx context.Context) (any, error) {
		if _, err := events.DeleteOne(ctx, bson.M{"_id": 1}); err != nil {
			return nil, err
		}
		return events.InsertOne(ctx, newEvent(7, 0))
	}))
	equal(t, must(events.CountDocuments(ctx, bson.M{})), int64(7))

	for _, want := range []string{"insert events 6", "update events 0", "delete events 1", "insert events 7"} {
		if !changes.Next(ctx) {
			t.Fatalf("no event for %q: %v", want, changes.Err())
		}
		var got change
		check(changes.Decode(&got))
		equal(t, fmt.Sprintf("%s %s %d", got.OperationType, got.Namespace.Coll, got.DocumentKey.ID), want)
	}
}
