// The client of the benchmark `inserts winston`. A logger writes one entry at a time, so several
// of them stand for the processes of an application. Prints each entry's time and milliseconds.
import { once } from "node:events";
import { MongoClient } from "mongodb";
import winston from "winston";
import { MongoDB } from "winston-mongodb";

const [uri, collection, ...numbers] = process.argv.slice(2);
const [expireAfterSeconds, loggers, until] = numbers.map(Number);
const client = await MongoClient.connect(uri);
const entries = [];

async function keepLogging() {
  const transport = new MongoDB({ db: Promise.resolve(client), collection, expireAfterSeconds });
  const logger = winston.createLogger({ transports: [transport] });
  for (let sent = Date.now(); sent < until; sent = Date.now()) {
    const start = performance.now();
    await Promise.all([once(transport, "logged"), logger.info("request served", { status: 200 })]);
    entries.push([sent, performance.now() - start]);
  }
}

await Promise.all(Array.from({ length: loggers }, keepLogging));
await client.close();
console.log(JSON.stringify(entries));
