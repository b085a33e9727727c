// The crawler's side of recrawl. Copy this file; `pool` comes from mysql2/promise.

/** The URL is finished: it was fetched, or has failed for good (404). */
export async function markUrlVisited(pool, id) {
  await pool.execute("UPDATE urls SET visited = 1 WHERE id = ?", [id]);
}

/** The URL has failed for now. Call `coolDownDomain` first, so that no reset sees the URL without its cooldown. */
export async function markUrlSkipped(pool, id) {
  await pool.execute("UPDATE urls SET visited = -1 WHERE id = ?", [id]);
}

/** Leave the URL's host alone for `seconds`. A longer cooldown is never shortened. */
export async function coolDownDomain(pool, url, seconds) {
  // The server works out the time, in UTC. A JavaScript Date would be stored in this process's zone.
  // The extra second makes up for the fraction that UTC_TIMESTAMP() drops.
  const end = "UTC_TIMESTAMP() + INTERVAL ? SECOND";
  const wait = Math.ceil(seconds) + 1;
  await pool.query(
    `INSERT INTO domain_cooldowns (domain, cooldown_until) VALUES (?, ${end})
     ON DUPLICATE KEY UPDATE cooldown_until = GREATEST(COALESCE(cooldown_until, UTC_TIMESTAMP()), ${end})`,
    [new URL(url).host, wait, wait],
  );
}

/** A cooldown does not recall URLs that are already pending, so ask before each fetch. */
export async function isDomainCooling(pool, url) {
  const [rows] = await pool.execute(
    "SELECT 1 FROM domain_cooldowns WHERE domain = ? AND cooldown_until > UTC_TIMESTAMP()",
    [new URL(url).host],
  );
  return rows.length > 0;
}

const LONGEST_WAIT = 7 * 24 * 3600;

/** The seconds that a Retry-After header asks for, as a number or an HTTP date; else `fallback`. */
export function retryAfterSeconds(header, fallback, now = Date.now()) {
  const text = (header ?? "").trim();
  if (/^\d+$/.test(text)) return Math.min(Number(text), LONGEST_WAIT);
  // Date.parse takes almost anything, and would read the old form without "GMT" as local time.
  const date = /^[A-Za-z]{3}.*\d\d:\d\d:\d\d/.test(text) ? Date.parse(`${text.replace(/ GMT$/, "")} GMT`) : NaN;
  return Number.isNaN(date) ? fallback : Math.min(Math.max((date - now) / 1000, 0), LONGEST_WAIT);
}
