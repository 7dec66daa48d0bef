import assert from "node:assert/strict";
import { once } from "node:events";
import { after, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { MongoClient } from "mongodb";
import winston from "winston";
import { MongoDB } from "winston-mongodb";
import { periods } from "../../drivers/storage.js";
import { waitUntil } from "../../drivers/wait.js";

const reader = new MongoClient(process.env.MONGODB_URI);
after(() => reader.close());

function messages() {
  const entries = reader.db("winston").collection("log").find();
  return entries.map(({ message }) => message).toArray();
}

/** Starts an application, which sets up its collection each time. Returns its log function. */
function start(context) {
  const transport = new MongoDB({
    db: process.env.MONGODB_URI,
    dbName: "winston",
    expireAfterSeconds: 5,
  });
  const logger = winston.createLogger({ transports: [transport] });
  context.after(() => logger.close());
  return (message) => Promise.all([once(transport, "logged"), logger.info(message)]);
}

test("a log survives a restart, reads back across a roll, and expires", async (context) => {
  await start(context)("before");
  await sleep(1200);
  await start(context)("after");
  assert.deepEqual(await messages(), ["before", "after"]);
  assert.equal((await periods("winston", "log")).length, 2);

  await waitUntil(async () => (await messages()).join() === "after");
  await waitUntil(async () => (await messages()).length === 0);
});
