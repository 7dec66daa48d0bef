// The status page in Chromium.
import assert from "node:assert/strict";
import { after, before, test } from "node:test";

import { MongoClient } from "mongodb";
import { chromium } from "playwright-core";

const HOUR = 3_600_000;
const DAY = 24 * HOUR;
const url = new URL("/", process.env.METRICS_URL).href;
const client = new MongoClient(process.env.MONGODB_URI);
// Playwright's own arguments already switch off background networking and updates.
const browser = await chromium.launch({ executablePath: process.env.CHROMIUM, args: ["--disable-quic"] });
const page = await browser.newPage({ viewport: { width: 1080, height: 600 }, deviceScaleFactor: 1.5 });

/** @type {string[]} */
const requests = [];
/** @type {string[]} */
const complaints = [];
page.on("request", (request) => requests.push(request.url()));
page.on("console", (message) => complaints.push(message.text()));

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
  await page.screenshot({ path: process.env.SCREENSHOT, fullPage: true });
});

after(() => Promise.all([browser.close(), client.close()]));

test("periods lie in order between the retention edge and now, as high as they are large", async () => {
  const card = page.locator("section", { hasText: "app.events" });
  const bars = await Promise.all((await card.locator("rect.period").all()).map((bar) => bar.boundingBox()));
  const [edge, now] = await Promise.all([".edge line", ".now line"].map((line) => card.locator(line).boundingBox()));
  const slack = 5;

  assert.ok(bars.length >= 10, `${bars.length} periods`);
  bars.slice(1).forEach((bar, at) => assert.ok(bar.x >= bars[at].x + bars[at].width));
  assert.ok(bars[0].x - 2 * slack < edge.x && edge.x < bars[1].x + slack);
  assert.ok(bars.at(-1).x - slack < now.x && now.x < bars.at(-1).x + bars.at(-1).width + slack);
  assert.ok(bars.at(-2).height > 1.3 * bars[1].height);
  assert.deepEqual(await card.locator("rect.doomed").boundingBox(), bars[0]);
  assert.deepEqual(await card.locator("rect.open").boundingBox(), bars.at(-1));
  assert.match(await card.locator("dl").innerText(), /next drop\s+in \d/);
});

test("both proxies are listed", async () => {
  assert.equal(await page.locator(".proxies li").count(), 2);
  assert.equal(await page.locator(".proxies li", { hasText: "this one" }).count(), 1);
});

test("a name with markup in it is found by searching, and stays text", async () => {
  const name = `</title></svg><img src="/x">"`;
  await client.db("load").collection(name).insertOne({ ts: new Date() });

  await page.getByRole("searchbox").fill(name);
  await page.getByRole("searchbox").press("Enter");
  await page.waitForURL(/\?q=/);

  assert.deepEqual(await page.locator(".collection h2").allInnerTexts(), [`load.${name}`]);
  assert.equal(await page.getByRole("searchbox").inputValue(), name);
  assert.equal(await page.locator("img, script").count(), 0);
});

test("it fits a phone", async () => {
  await page.setViewportSize({ width: 380, height: 700 });
  await page.goto(url);
  assert.equal(await page.evaluate("document.documentElement.scrollWidth"), 380);
});

test("nothing but the page itself was loaded", () => {
  assert.deepEqual([...new Set(requests.map((request) => request.split("?")[0]))], [url]);
  assert.deepEqual(complaints, []);
});
