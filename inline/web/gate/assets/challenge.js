(function () {
  "use strict";
  const COOKIE = "deflect_challenge3", ROUNDS = "inline-rounds";
  const MAX_ROUNDS = 4, ROUNDS_MS = 20000, SLICE_MS = 40;
  const settings = document.getElementById("inline").dataset;
  const progress = document.getElementById("inline-progress");
  const status = document.getElementById("inline-status");
  const retry = document.getElementById("inline-retry");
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

  function giveUp(message) {
    progress.hidden = true;
    status.className = "note bad";
    status.textContent = message;
    retry.hidden = false;
    retry.onclick = () => location.reload();
  }

  // A browser whose cookie is never accepted would otherwise reload until it was blocked.
  function goingInCircles() {
    try {
      const rounds = JSON.parse(sessionStorage.getItem(ROUNDS) || "[]").filter(at => Date.now() - at < ROUNDS_MS);
      sessionStorage.setItem(ROUNDS, JSON.stringify([...rounds, Date.now()]));
      return rounds.length >= MAX_ROUNDS;
    } catch (error) {
      return false;
    }
  }

  function stored(solution) {
    try {
      // The last solution is kept too, for a visitor who moves between IPv4 and IPv6.
      const last = document.cookie.match(`(?:^|; )${COOKIE}=([0-9a-f]{64})`);
      const secure = location.protocol === "https:" ? "; Secure" : "";
      document.cookie = `${COOKIE}=${solution}${last ? "." + last[1] : ""}` +
        `; Path=/; Max-Age=${settings.lifetime}; SameSite=Lax${secure}`;
      return document.cookie.includes(solution);
    } catch (error) {
      return false;
    }
  }

  function finish(counter) {
    if (!stored(settings.puzzle + counter.toString(16).padStart(8, "0"))) {
      return giveUp("The check needs cookies. Allow them for this site, then try again.");
    }
    if (goingInCircles()) {
      return giveUp("The site keeps asking for a new check. Your network address may be changing.");
    }
    progress.value = 1;
    status.textContent = "Done. Opening the page\u2026";
    location.reload();
  }

  // Messages yield to the page as timers do, and are not slowed down in a background tab.
  const slices = new MessageChannel();
  let counter = 0;
  slices.port1.onmessage = function () {
    for (const until = performance.now() + SLICE_MS; performance.now() < until;) {
      for (let tries = 0; tries < 1024; tries++, counter++) {
        if (Math.clz32(firstWordOfHash(counter)) >= difficulty) return finish(counter);
      }
    }
    if (counter >= 2 ** 32) return location.reload();
    // The chance of having finished by now.
    progress.value = 1 - Math.exp(-counter / 2 ** difficulty);
    slices.port2.postMessage(0);
  };
  progress.hidden = false;
  status.textContent = "Working\u2026";
  slices.port2.postMessage(0);
})();
