/* global db, print */
const assert = require("node:assert");

// The shell's objects come from another realm, so compare their JSON.
const same = (found, expected) => assert.equal(JSON.stringify(found), JSON.stringify(expected));

const database = db.getSiblingDB("mongosh");
const events = database.events;
events.createIndex({ ts: 1 }, { expireAfterSeconds: 30 * 86_400 });
for (const days of [40, 4, 3, 2, 1]) {
  events.insertOne({ _id: days, ts: new Date(Date.now() - days * 86_400_000), odd: days % 2 });
}

same(database.getCollectionNames(), ["events"]);
same(events.getIndexes()[1].expireAfterSeconds, 30 * 86_400);
same(events.find({}, { _id: 1 }).sort({ ts: -1 }).limit(2).toArray(), [{ _id: 1 }, { _id: 2 }]);
same(events.countDocuments(), 4);
same(events.distinct("odd").sort(), [0, 1]);
same(events.aggregate([{ $match: { odd: 1 } }, { $count: "n" }]).toArray(), [{ n: 2 }]);
same(events.findOneAndUpdate({ _id: 4 }, { $currentDate: { ts: true } }).odd, 0);
same(events.deleteMany({ odd: 1 }).deletedCount, 2);
same(events.stats().ns, "mongosh.events");
same(events.validate().valid, true);
same(events.find({ _id: 2 }).explain().ok, 1);
events.drop();
same(database.getCollectionNames(), []);
print("mongosh: ok");
