const form = part("form"), field = part("password"), submit = part("submit"), refusal = part("refusal");
const REFUSALS = {
  401: "That password is not right.",
  403: "This site is refusing your requests. Try again in a few minutes, or contact the people who run it.",
  429: "Too many attempts. Wait a minute, then try again.",
};
const IS_LOGGED_IN = "%?", WAITING = 202, YES = 204, NO = 412;
let reference = "";

// nginx does not show the gate a request's body, and URLs are logged, so the password goes in a header.
async function ask(value) {
  const options = { headers: { "X-Inline-Password": value }, cache: "no-store", redirect: "error" };
  const answer = await fetch(address, options).catch(() => ({}));
  // The page that nginx sends with a denial holds a reference, which `inline why` explains.
  const found = answer.status === 403 && (await answer.text().catch(() => "")).match(/<code>([\w-]+)</);
  reference = found ? ` Your reference is ${found[1]}.` : "";
  return answer.status;
}

async function logIn(password) {
  let status;
  while ((status = await ask(encodeURIComponent(password))) === WAITING) {
    say("Your password is waiting for its turn to be checked. Keep this page open.");
    await new Promise(done => setTimeout(done, 500));
  }
  say("");
  // No script can see the login's cookie, so only the gate knows whether the browser has kept it.
  return status === YES ? ask(IS_LOGGED_IN) : status;
}

form.onsubmit = async function (event) {
  event.preventDefault();
  if (submit.getAttribute("aria-disabled")) return;
  submit.setAttribute("aria-disabled", "true");
  refusal.textContent = "";
  const status = await logIn(field.value);
  if (status === YES) {
    form.hidden = part("plain").hidden = true;
    say("Done. Opening the page\u2026");
    return resume(false);
  }
  if (status === NO) askForCookies("Logging in");
  else refusal.textContent = (REFUSALS[status] || "The password could not be checked. Try again in a moment.") + reference;
  submit.removeAttribute("aria-disabled");
  field.focus();
  field.select();
};
form.hidden = false;
part("plain").hidden = window.isSecureContext;
field.focus();
