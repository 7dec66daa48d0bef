// The status page in Chromium.
import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtemp, rm, writeFile } from "node:fs/promises";
import { hostname, tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { after, before, test } from "node:test";

import { MongoClient } from "mongodb";
import { chromium } from "playwright-core";

const HOUR = 3_600_000;
const DAY = 24 * HOUR;
const DESKTOP = { width: 1080, height: 600 };
const PHONE = { width: 380, height: 700 };
const url = new URL("/", process.env.METRICS_URL).href;
const client = new MongoClient(process.env.MONGODB_URI);
const direct = new MongoClient(process.env.DIRECT_URI);
// Playwright's own arguments already switch off background networking and updates.
const browser = await chromium.launch({ executablePath: process.env.CHROMIUM, args: ["--disable-quic"] });
const page = await browser.newPage({ viewport: DESKTOP, deviceScaleFactor: 1.5 });
page.setDefaultTimeout(60_000);

/** @type {string[]} */
const requests = [];
/** @type {string[]} */
const complaints = [];
page.on("request", (request) => requests.push(request.url()));
page.on("console", (message) => complaints.push(message.text()));
page.on("pageerror", (error) => complaints.push(error.message));

/**
 * @param {string} name
 * @param {import("playwright-core").Page} of
 * @returns {import("playwright-core").Locator}
 */
function card(name, of = page) {
  return of.locator(`section[id="collection:${name}"]`);
}

/**
 * @param {import("playwright-core").Locator} of a card
 * @param {string} name
 * @returns {import("playwright-core").Locator}
 */
function figure(of, name) {
  return of.locator(`dt:text-is("${name}") + dd`);
}

/**
 * @param {string} name
 * @param {import("playwright-core").Page} of
 * @returns {Promise<void>}
 */
async function keepPicture(name, of = page) {
  if (process.env.SCREENSHOTS) {
    await of.screenshot({ path: join(process.env.SCREENSHOTS, `${name}.png`), fullPage: true });
  }
}

/**
 * Starts a proxy with a catalog of its own, and opens its page. Both end with the test.
 * @param {import("node:test").TestContext} context
 * @param {string} catalog
 * @param {(directory: string) => string} rules
 * @returns {Promise<{proxy: import("node:child_process").ChildProcess, app: MongoClient, tab: import("playwright-core").Page}>}
 */
async function ownProxy(context, catalog, rules) {
  const directory = await mkdtemp(join(tmpdir(), "mongoroll-page-"));
  const keys = `upstream = "${process.env.DIRECT_URI}"\nlisten = "127.0.0.1:0"\nmetrics = "127.0.0.1:0"`;
  await writeFile(join(directory, "proxy.toml"), `${keys}\ncatalog = "${catalog}"\n${rules(directory)}`);
  const proxy = spawn(process.env.MONGOROLL, ["serve"], { cwd: directory, stdio: ["ignore", "pipe", "ignore"] });
  const exited = once(proxy, "exit");
  const addresses = [];
  for await (const line of createInterface({ input: proxy.stdout })) {
    if (addresses.push(line.split(" ").at(-1)) === 3) break;
  }
  const app = new MongoClient(addresses[0]);
  const tab = await browser.newPage({ viewport: DESKTOP, deviceScaleFactor: 1.5 });
  context.after(async () => {
    proxy.kill("SIGCONT");
    await Promise.all([tab.close(), app.close()]);
    proxy.kill("SIGKILL");
    await exited;
    await rm(directory, { recursive: true });
  });
  tab.setDefaultTimeout(60_000);
  await tab.goto(addresses[1]);
  return { proxy, app, tab };
}

/**
 * Writes history in time order, from just inside the retention up to now.
 * @param {string} name
 * @param {number} retention in milliseconds
 * @param {(age: number) => number} volume how many documents to write at a share of the retention
 * @returns {Promise<void>}
 */
async function load(name, retention, volume) {
  const [now, steps] = [Date.now(), 240];
  for (let step = steps - 1; step >= 0; step--) {
    const ts = new Date(now - (retention * step) / steps);
    const length = Math.ceil(volume(step / steps));
    await client.db("app").collection(name).insertMany(Array.from({ length }, () => ({ ts, text: "x".repeat(400) })));
  }
}

before(async () => {
  await load("events", 30 * DAY, (age) => 330 - 190 * age + 45 * Math.sin(age * 14));
  await load("page_views", DAY, (age) => 90 - 65 * Math.cos(age * 2 * Math.PI - 0.9));
  // Sizes on disk follow at a checkpoint.
  await client.db("admin").command({ fsync: 1 });
  await page.goto(url);
  await card("app.page_views").getByText(/measured (now|\ds ago)/).waitFor();
  await page.screenshot({ path: process.env.SCREENSHOT, fullPage: true });
});

after(() => Promise.all([browser.close(), client.close(), direct.close()]));

test("periods lie in order between the retention edge and now, as high as they are large", async () => {
  const events = card("app.events");
  const bars = await Promise.all((await events.locator("rect.period").all()).map((bar) => bar.boundingBox()));
  const [edge, now] = await Promise.all([".edge line", ".now line"].map((line) => events.locator(line).boundingBox()));
  const slack = 5;

  assert.ok(bars.length >= 10, `${bars.length} periods`);
  bars.slice(1).forEach((bar, at) => assert.ok(bar.x >= bars[at].x + bars[at].width));
  assert.ok(bars[0].x - 2 * slack < edge.x && edge.x < bars[1].x + slack);
  assert.ok(bars.at(-1).x - slack < now.x && now.x < bars.at(-1).x + bars.at(-1).width + slack);
  assert.ok(bars.at(-2).height > 1.3 * bars[1].height);
  assert.deepEqual(await events.locator("rect.doomed").boundingBox(), bars[0]);
  assert.deepEqual(await events.locator("rect.open").boundingBox(), bars.at(-1));
  assert.match(await events.locator("dl").innerText(), /next drop\s+in \d/);
});

test("it says which rules are loaded, and where to connect", async () => {
  assert.deepEqual(await page.locator("#rules strong").allInnerTexts(), ["app.events", "app.page_views", "load.*"]);
  assert.match(await page.locator("#rules li").nth(1).innerText(), /1 collection\s+keeps 1d by ts in periods of 1h/);
  assert.match(await page.locator("#rules li").nth(2).innerText(), /nothing rolls under it yet/);
  assert.equal(await page.locator(".connect code").innerText(), process.env.MONGODB_URI);
  assert.equal(await page.locator(".verdict").innerText(), "2 collections roll as their rules say");
});

test("each proxy is listed with its host and version", async () => {
  assert.deepEqual(await page.locator("#proxies strong").allInnerTexts(), [hostname(), hostname()]);
  assert.equal(await page.locator("#proxies li", { hasText: /version \d+\.\d+/ }).count(), 2);
  assert.ok((await page.locator("#proxies li", { hasText: "this one" }).innerText()).includes(process.env.MONGODB_URI));
});

test("the next drop frees what the oldest period has on disk", async () => {
  const oldest = card("app.events").locator("tbody tr", { hasText: "events_p" }).first();
  assert.equal(await figure(card("app.events"), "it frees").innerText(), await oldest.locator("td").nth(4).textContent());
});

test("it fits a phone, where the chart shows the present and no two labels overlap", async () => {
  await page.setViewportSize(PHONE);
  assert.equal(await page.evaluate("document.documentElement.scrollWidth"), PHONE.width);
  for (const name of ["app.events", "app.page_views"]) {
    const chart = await card(name).locator("svg").boundingBox();
    const shown = await card(name).locator(".now line, .edge line, rect.open, text:visible").all();
    for (const box of await Promise.all(shown.map((part) => part.boundingBox()))) {
      assert.ok(chart.x <= box.x && box.x + box.width <= Math.min(PHONE.width, chart.x + chart.width), name);
    }
    const ticks = await Promise.all((await card(name).locator(".tick:visible").all()).map((tick) => tick.boundingBox()));
    assert.ok(ticks.length >= 2);
    ticks.slice(1).forEach((tick, at) => assert.ok(tick.x > ticks[at].x + ticks[at].width));
  }
  await keepPicture("phone");
  await page.setViewportSize(DESKTOP);
});

test("it follows a deleteMany in closed periods by itself, says how old its figures are, and keeps a table open", async () => {
  const events = client.db("app").collection("events");
  await card("app.events").locator("summary").click();

  await events.deleteMany({ ts: { $lt: new Date(Date.now() - 15 * DAY) } });

  const left = (await events.countDocuments()).toLocaleString("en-US");
  await figure(card("app.events"), "documents").getByText(left, { exact: true }).waitFor({ timeout: 30_000 });
  assert.match(await card("app.events").locator(".age").innerText(), /^measured (now|\d+s ago)$/);
  assert.ok(await card("app.events").locator("table").isVisible());
});

test("search ignores case and spaces, and needs no Enter", async () => {
  await page.getByRole("searchbox").fill("  Page VIEWS ");
  await card("app.events").waitFor({ state: "detached" });
  assert.deepEqual(await page.locator(".collection h2").allInnerTexts(), ["app.page_views"]);

  await page.reload();
  assert.deepEqual(await page.locator(".collection h2").allInnerTexts(), ["app.page_views"]);
  await page.getByRole("searchbox").fill("absent");
  await page.getByRole("link", { name: "Show all" }).click();
  await card("app.events").waitFor();
});

test("a name with markup in it is found by searching, and stays text", async () => {
  const name = `</title></svg></script><img src="/x">"`;
  await client.db("load").collection(name).insertOne({ ts: new Date() });

  await page.getByRole("searchbox").fill(name);
  await page.getByRole("searchbox").press("Enter");
  await card("app.events").waitFor({ state: "detached" });

  for (const look of [() => {}, () => page.reload()]) {
    await look();
    assert.deepEqual(await page.locator(".collection h2").allInnerTexts(), [`load.${name}`]);
    assert.equal(await page.getByRole("searchbox").inputValue(), name);
    assert.equal(await page.locator("img, script").count(), 1);
  }
});

test("nothing but the page itself was loaded", async () => {
  await page.close();
  assert.deepEqual([...new Set(requests.map((request) => request.split("?")[0]))], [url]);
  assert.deepEqual(complaints, []);
});

test("every collection can be reached, page by page", async (context) => {
  const rule = `[[collection]]\nnamespace = "many.*"\ntime_field = "ts"\nretention = "30d"`;
  const { app, tab } = await ownProxy(context, "catalog_of_many", () => rule);
  const names = Array.from({ length: 45 }, (_, at) => `c${String(at).padStart(2, "0")}`);
  await Promise.all(names.map((name) => app.db("many").collection(name).insertOne({ ts: new Date() })));
  await tab.getByText("1 to 20 of 45").waitFor();

  const seen = await tab.locator(".collection h2").allInnerTexts();
  for (const range of ["21 to 40 of 45", "41 to 45 of 45"]) {
    await tab.getByRole("link", { name: "Next" }).click();
    await tab.getByText(range).waitFor();
    await tab.waitForLoadState();
    seen.push(...(await tab.locator(".collection h2").allInnerTexts()));
  }

  assert.deepEqual(seen.toSorted(), names.map((name) => `many.${name}`));
  assert.equal(await tab.getByRole("link", { name: "Next" }).count(), 0);
  await keepPicture("pages", tab);
});

test("it says what waits for apply, why a drop is late, and what will never expire", async (context) => {
  const orders = direct.db("shop").collection("orders");
  await orders.insertMany([1, 2, 40, 50, 60].map((days) => ({ ts: new Date(Date.now() - days * DAY) })));
  const { app, tab } = await ownProxy(
    context,
    "catalog_of_shop",
    (directory) => `
      [[collection]]
      namespace = "shop.audit"
      time_field = "ts"
      retention = "2s"
      period = "1s"
      archive = { url = "file://${directory}/unmounted" }

      [[collection]]
      namespace = "shop.*"
      time_field = "ts"
      retention = "30d"`,
  );
  await app.db("shop").collection("audit").insertOne({ ts: new Date() });
  await app.db("shop").collection("carts").insertMany([{ ts: new Date() }, { ts: "today" }]);

  await tab.locator(".waiting", { hasText: /shop\.orders[^]*would expire 3 of 5 documents/ }).waitFor();
  await card("shop.audit", tab).getByText(/Archiving fails on .*unmounted is not a directory; create or mount it/).waitFor();
  await figure(card("shop.audit", tab), "next drop").getByText("held back").waitFor();
  await card("shop.carts", tab).getByText("No readable time in 1 of 2 documents (50%)").waitFor();
  await tab.getByText("3 collections need attention").waitFor();
  await keepPicture("trouble", tab);
  await tab.setViewportSize(PHONE);
  await tab.emulateMedia({ colorScheme: "dark" });
  assert.equal(await tab.evaluate("document.documentElement.scrollWidth"), PHONE.width);
  await keepPicture("trouble-phone-dark", tab);

  await orders.drop();
  await tab.locator(".waiting").waitFor({ state: "detached" });
});

test("it says when it cannot refresh, and recovers", async (context) => {
  const { proxy, tab } = await ownProxy(context, "catalog_of_nothing", () => "");
  assert.ok(await tab.locator("#stale").isHidden());

  proxy.kill("SIGSTOP");
  await tab.getByRole("alert").waitFor();
  const shown = await tab.locator("#updated").innerText();
  assert.ok((await tab.getByRole("alert").innerText()).endsWith(`It shows those of ${shown}.`));
  await keepPicture("stale", tab);

  proxy.kill("SIGCONT");
  await tab.getByRole("alert").waitFor({ state: "hidden" });
  assert.notEqual(await tab.locator("#updated").innerText(), shown);
});
