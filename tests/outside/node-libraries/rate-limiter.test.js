import assert from "node:assert/strict";
import { after, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { MongoClient } from "mongodb";
import { RateLimiterMongo, RateLimiterRes } from "rate-limiter-flexible";
import { periods } from "../../drivers/storage.js";

const POINTS = 10;

const storeClient = new MongoClient(process.env.MONGODB_URI);
after(() => storeClient.close());
const limiter = new RateLimiterMongo({
  storeClient,
  dbName: "rate_limiter",
  tableName: "limits",
  points: POINTS,
  duration: 6,
});
await limiter.createIndexes();

/** How many of `attempts` racing requests get through. */
async function race(key, attempts) {
  const refused = (refusal) => {
    if (refusal instanceof RateLimiterRes) return false;
    throw refusal;
  };
  const requests = Array.from({ length: attempts }, () => limiter.consume(key).catch(refused));
  return (await Promise.all(requests)).filter(Boolean).length;
}

test("a limit holds under races and across a roll, and lifts when it expires", async () => {
  assert.equal(await race("ann", 4), 4);
  await sleep(1500);
  assert.equal(await race("bob", 30), POINTS);
  assert.ok((await periods("rate_limiter", "limits")).length >= 2);
  assert.equal(await race("ann", 30), POINTS - 4);

  const { consumedPoints, msBeforeNext } = await limiter.get("ann");
  assert.equal(consumedPoints, 34);
  await sleep(msBeforeNext + 200);
  assert.equal(await race("ann", 30), POINTS);
});

test("a block extends a key that lies in a closed period", async () => {
  await limiter.consume("eve");
  await sleep(1500);
  await limiter.block("eve", 60);
  assert.equal(await race("eve", 5), 0);
  assert.ok((await limiter.get("eve")).msBeforeNext > 30_000);
  assert.equal(await limiter.delete("eve"), true);
  assert.equal(await race("eve", 5), 5);
});
