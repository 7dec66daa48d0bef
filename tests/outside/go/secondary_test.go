package scenario

import (
	"context"
	"os"
	"testing"
	"time"

	"go.mongodb.org/mongo-driver/v2/bson"
	"go.mongodb.org/mongo-driver/v2/mongo"
	"go.mongodb.org/mongo-driver/v2/mongo/options"
	"go.mongodb.org/mongo-driver/v2/x/mongo/driver/connstring"
)

// ../secondaries/read says what is stored.
func TestCursorSessionAndStreamOnASecondary(t *testing.T) {
	uri, isSet := os.LookupEnv("SECONDARY_URI")
	if !isSet {
		t.Skip("it needs a set of three")
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	client := must(mongo.Connect(options.Client().ApplyURI(uri + "&w=1")))
	defer client.Disconnect(ctx)
	events := client.Database(must(connstring.Parse(uri)).Database).Collection("events")
	changes := must(events.Watch(ctx, []bson.M{{"$match": bson.M{"documentKey._id": "go"}}}))

	var found []event
	newestFirst := options.Find().SetSort(bson.M{"_id": -1}).SetBatchSize(1)
	check(must(events.Find(ctx, bson.M{"n": 0}, newestFirst)).All(ctx, &found))
	equal(t, []int{len(found), found[0].ID, found[3].ID}, []int{4, 3, 0})

	session := must(client.StartSession())
	defer session.EndSession(ctx)
	causal := mongo.NewSessionContext(ctx, session)
	must(events.InsertOne(causal, bson.M{"_id": "go", "ts": time.Now()}))
	equal(t, must(events.CountDocuments(causal, bson.M{"_id": "go"})), int64(1))
	equal(t, changes.Next(ctx), true)
	equal(t, changes.Current.Lookup("ns", "coll").StringValue(), "events")
}
