import assert from "node:assert/strict";
import { after, test } from "node:test";
import mongoose from "mongoose";
import { periods } from "../../drivers/storage.js";

const connection = await mongoose
  .createConnection(process.env.MONGODB_URI, { dbName: "mongoose" })
  .asPromise();
after(() => connection.close());

const fields = {
  ts: { type: Date, expires: "30d" },
  key: { type: String, unique: true },
  user: { type: mongoose.Schema.Types.ObjectId, ref: "User" },
};
const User = connection.model("User", new mongoose.Schema({ name: String }));
const Event = connection.model("Event", new mongoose.Schema(fields));
await Event.init();

const ann = await User.create({ name: "Ann" });
for (const days of [40, 4, 3, 2, 1]) {
  await Event.create({ ts: Date.now() - days * 86_400_000, key: `k${days}`, user: ann });
}

test("syncIndexes finds nothing to change after rolls", async () => {
  assert.ok((await periods("mongoose", "events")).length >= 4);
  assert.deepEqual(await Event.diffIndexes(), { toDrop: [], toCreate: [] });
  assert.deepEqual(await Event.syncIndexes(), []);
});

test("queries, population and saves reach every period", async () => {
  const events = await Event.find().sort("ts").populate("user");
  assert.deepEqual(
    events.map(({ key, user }) => `${key} ${user.name}`),
    ["k4 Ann", "k3 Ann", "k2 Ann", "k1 Ann"],
  );
  await events[0].set({ ts: Date.now() }).save();
  assert.equal((await Event.findOne().sort("-ts")).key, "k4");
  await assert.rejects(Event.create({ ts: Date.now(), key: "k3" }), {
    code: 11000,
    keyValue: { key: "k3" },
  });
});

test("syncIndexes carries a change of schema to every period", async () => {
  const schema = new mongoose.Schema({ ...fields, key: String }, { autoIndex: false });
  const Changed = connection.model("Changed", schema.index({ user: 1, ts: -1 }), "events");
  assert.deepEqual(await Changed.syncIndexes(), ["key_1"]);
  assert.deepEqual(await Changed.diffIndexes(), { toDrop: [], toCreate: [] });
  await Changed.create({ ts: Date.now(), key: "k3", user: ann });
  assert.equal(await Changed.countDocuments({ user: ann }).hint({ user: 1, ts: -1 }), 5);
});
