import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";

export async function waitUntil(condition) {
  const deadline = Date.now() + 60_000;
  while (!(await condition())) {
    assert.ok(Date.now() < deadline, `waited a minute in vain for ${condition}`);
    await sleep(100);
  }
}
