// The Node driver reads from a secondary. tests/outside/secondaries/read says what is stored.
import assert from "node:assert/strict";
import { after, test } from "node:test";
import { MongoClient } from "mongodb";

const client = new MongoClient(process.env.SECONDARY_URI, { w: 1 });
after(() => client.close());

test("a cursor, a session and a stream work on a secondary", async () => {
  const events = client.db().collection("events");
  const session = client.startSession();
  const changes = events.watch([{ $match: { "documentKey._id": "node" } }]);
  await changes.tryNext();
  const found = await events.find({ n: 0 }).sort({ _id: -1 }).batchSize(1).toArray();
  assert.deepEqual(
    found.map((event) => event._id),
    [3, 2, 1, 0],
  );
  await events.insertOne({ _id: "node", ts: new Date() }, { session });
  assert.equal(await events.countDocuments({ _id: "node" }, { session }), 1);
  assert.equal((await changes.next()).ns.coll, "events");
  await changes.close();
});
