// The Node driver loads a log through the proxy. `run` provides the servers and the log.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { after, before, describe, test } from "node:test";
import { MongoClient } from "mongodb";
import { areDropped, periods } from "./storage.js";
import { waitUntil } from "./wait.js";

const RETENTION_MS = 20_000;
const CLOCK_TOLERANCE_MS = 100;

const proxy = new MongoClient(process.env.MONGODB_URI);
after(() => proxy.close());

const log = readFileSync(process.env.LOG_FILE, "utf8")
  .trimEnd()
  .split("\n")
  .map((line, number) => {
    const { t, c, msg } = JSON.parse(line);
    return { _id: number, t: new Date(t.$date), c, msg };
  });

async function load(name) {
  const collection = proxy.db("node").collection(name);
  await collection.createIndex({ t: 1 });
  await collection.insertMany(log);
  assert.ok((await periods("node", name)).length >= 3);
  return collection;
}

test("entries vanish on time and their periods are dropped", async () => {
  const fading = await load("fading_log");
  const closed = (await periods("node", "fading_log")).slice(0, -1);
  const liveAt = (moment) => log.filter(({ t }) => t.getTime() + RETENTION_MS > moment).length;
  const counts = new Set();
  await waitUntil(async () => {
    const most = liveAt(Date.now() - CLOCK_TOLERANCE_MS);
    const count = (await fading.find().toArray()).length;
    const least = liveAt(Date.now() + CLOCK_TOLERANCE_MS);
    assert.ok(least <= count && count <= most, `${count} is not within ${least} to ${most}`);
    counts.add(count);
    return count === 0;
  });
  assert.ok(counts.size >= 3);
  await waitUntil(() => areDropped("node", closed));
});

describe("a log in several periods", () => {
  let kept;
  before(async () => {
    kept = await load("kept_log");
  });

  test("reads back in the order it was written", async () => {
    assert.deepEqual(await kept.find().batchSize(50).toArray(), log);
  });

  test("gives the latest entries of a time range", async () => {
    const end = log.at(-1).t;
    const found = kept.find({ t: { $lt: end } }, { sort: { t: -1, _id: -1 }, limit: 50 });
    const expected = log.filter(({ t }) => t < end).sort((a, b) => b.t - a.t || b._id - a._id);
    assert.deepEqual(await found.toArray(), expected.slice(0, 50));
  });

  test("knows its components", async () => {
    const components = [...new Set(log.map(({ c }) => c))];
    assert.deepEqual((await kept.distinct("c")).sort(), components.sort());
  });

  test("is updated and deleted from in every period", async () => {
    const network = log.filter(({ c }) => c === "NETWORK").length;
    const updated = await kept.updateMany({ c: "NETWORK" }, { $set: { noise: true } });
    assert.equal(updated.modifiedCount, network);
    assert.equal((await kept.deleteMany({ noise: true })).deletedCount, network);
    assert.equal(await kept.countDocuments(), log.length - network);
  });
});
