import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import { after, test } from "node:test";
import { promisify } from "node:util";
import MongoStore from "connect-mongo";
import session from "express-session";
import { areDropped, periods } from "../../drivers/storage.js";
import { waitUntil } from "../../drivers/wait.js";

const LIFETIME_MS = 4000;

const store = MongoStore.create({ mongoUrl: process.env.MONGODB_URI, dbName: "connect_mongo" });
const sessions = session({
  store,
  secret: "test",
  rolling: true,
  resave: false,
  saveUninitialized: false,
  cookie: { maxAge: LIFETIME_MS },
});
// `/NAME` logs in; `/` only touches the session. Both answer with the user.
const server = createServer((request, response) =>
  sessions(request, response, (error) => {
    if (error) throw error;
    if (request.url !== "/") request.session.user = request.url.slice(1);
    response.end(request.session.user ?? "nobody");
  }),
).listen(0, "127.0.0.1");
await once(server, "listening");
after(() => {
  server.close();
  return store.close();
});

/** Logs in, and returns a function that asks the server who it is. */
async function logIn(user) {
  const site = `http://127.0.0.1:${server.address().port}/`;
  const response = await fetch(site + user);
  assert.equal(await response.text(), user);
  const cookie = response.headers.get("set-cookie").split(";")[0];
  return async () => (await fetch(site, { headers: { cookie } })).text();
}

test("an active session outlives its first period and an idle one expires", async () => {
  const [active, idle] = [await logIn("ann"), await logIn("bob")];
  const first = await periods("connect_mongo", "sessions");
  const stored = promisify(store.length.bind(store));
  assert.notDeepEqual(first, []);
  assert.equal(await stored(), 2);

  const idleExpiry = Date.now() + LIFETIME_MS + 200;
  await waitUntil(async () => {
    assert.equal(await active(), "ann");
    return Date.now() > idleExpiry && areDropped("connect_mongo", first);
  });
  assert.equal(await idle(), "nobody");
  assert.equal(await stored(), 1);
});
