// A look behind the proxy.
import { after } from "node:test";
import { MongoClient } from "mongodb";

const direct = new MongoClient(process.env.DIRECT_URI);
after(() => direct.close());

/** The periods of a collection that hold documents, oldest first. */
export async function periods(databaseName, collectionName) {
  const database = direct.db(databaseName);
  const filled = [];
  for await (const { name } of database.listCollections({ name: RegExp(`^${collectionName}_p`) })) {
    if (await database.collection(name).estimatedDocumentCount()) filled.push(name);
  }
  return filled.sort();
}

export async function areDropped(databaseName, names) {
  const left = direct.db(databaseName).listCollections({ name: { $in: names } });
  return (await left.toArray()).length === 0;
}
