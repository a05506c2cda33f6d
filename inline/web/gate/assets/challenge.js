const COOKIE = "deflect_challenge3", ROUNDS = "inline-rounds";
const MAX_ROUNDS = 4, ROUNDS_MS = 20000, SLICE_MS = 40;
const progress = part("progress"), settings = progress.dataset;
const difficulty = Number(settings.difficulty);

// SHA-256 is written out because crypto.subtle is missing on plain HTTP.
// Its constants are the fractions of the square and cube roots of the first primes.
const primes = [];
for (let n = 2; primes.length < 64; n++) if (primes.every(p => n % p)) primes.push(n);
const fraction = root => (root % 1) * 2 ** 32;
const START = Int32Array.from(primes.slice(0, 8), p => fraction(Math.sqrt(p)));
const K = Int32Array.from(primes, p => fraction(Math.cbrt(p)));
const turn = (x, n) => x >>> n | x << 32 - n;

// One block: seven words of puzzle, the counter, and the padding of a 256-bit message.
const w = new Int32Array(64);
w.set(settings.puzzle.match(/.{8}/g).map(word => parseInt(word, 16)));
w[8] = 1 << 31;
w[15] = 256;

function firstWordOfHash(counter) {
  w[7] = counter;
  for (let i = 16; i < 64; i++) {
    const x = w[i - 15], y = w[i - 2];
    w[i] = w[i - 16] + (turn(x, 7) ^ turn(x, 18) ^ x >>> 3) + w[i - 7] + (turn(y, 17) ^ turn(y, 19) ^ y >>> 10);
  }
  let a = START[0], b = START[1], c = START[2], d = START[3];
  let e = START[4], f = START[5], g = START[6], h = START[7];
  for (let i = 0; i < 64; i++) {
    const t = h + (turn(e, 6) ^ turn(e, 11) ^ turn(e, 25)) + (e & f ^ ~e & g) + K[i] + w[i] | 0;
    const u = (turn(a, 2) ^ turn(a, 13) ^ turn(a, 22)) + (a & b ^ a & c ^ b & c) | 0;
    h = g; g = f; f = e; e = d + t | 0; d = c; c = b; b = a; a = t + u | 0;
  }
  return a + START[0];
}

// When this tab last passed. One whose cookie is never accepted would otherwise go round for ever.
const rounds = attempt(() => JSON.parse(sessionStorage.getItem(ROUNDS)).filter(at => Date.now() - at < ROUNDS_MS)) || [];
const solutions = (name = COOKIE + "\\w*") => attempt(() => document.cookie.match(`(?:^|; )${name}=([0-9a-f]{64})`)[1]);
const heldAtFirst = solutions();

function stored(name, solution) {
  // The last solution is kept too, for a visitor who moves between IPv4 and IPv6.
  const last = solutions(name);
  // The cookie proves work and grants nothing, so other sites' forms and frames may carry it.
  const scope = location.protocol !== "https:" ? "" : "; Secure; SameSite=None" + (isEmbedded ? "; Partitioned" : "");
  attempt(() => document.cookie = `${name}=${solution}${last && "." + last}; Path=/; Max-Age=${settings.lifetime}${scope}`);
  return solutions(name);
}

function finish(hasCookie) {
  progress.value = 1;
  progress.hidden = !hasCookie || rounds.length >= MAX_ROUNDS || isForm && !isOwn;
  if (hasCookie && rounds.length < MAX_ROUNDS) {
    attempt(() => sessionStorage.setItem(ROUNDS, JSON.stringify([...rounds, Date.now()])));
    say("Done. Opening the page\u2026");
    return resume(true);
  }
  if (!hasCookie) askForCookies("The check");
  else say("The site keeps asking for a new check, perhaps because your network address is changing." +
    " Turn off any VPN or proxy, or wait a moment, then try again.", "bad");
  if (hasCookie || !isEmbedded) offerButton("Try again", () => resume(false));
}

// Messages yield to the page as timers do, and are not slowed down in a background tab.
const slices = new MessageChannel();
let counter = 0;
slices.port1.onmessage = function () {
  // Of many tabs opened at once, one does the work for all.
  if (!rounds.length && !isForm && solutions() !== heldAtFirst) return finish(true);
  for (const until = performance.now() + SLICE_MS; performance.now() < until;) {
    for (let tries = 0; tries < 1024; tries++, counter++) {
      if (Math.clz32(firstWordOfHash(counter)) < difficulty) continue;
      const solution = settings.puzzle + counter.toString(16).padStart(8, "0");
      // Plain HTTP cannot replace a cookie that HTTPS has set, so it then takes another name.
      return finish(stored(COOKIE, solution) || stored(COOKIE + "_http", solution));
    }
  }
  if (counter >= 2 ** 32) return resume(false);
  // The chance of having finished by now.
  progress.value = 1 - Math.exp(-counter / 2 ** difficulty);
  slices.port2.postMessage(0);
};
progress.hidden = false;
say("Working\u2026");
slices.port2.postMessage(0);
