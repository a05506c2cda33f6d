(function () {
  "use strict";
  const [form, field, status, submit, plain] =
    ["form", "password", "status", "submit", "plain"].map(name => document.getElementById("inline-" + name));
  const REFUSALS = {
    401: "That password is not right.",
    403: "Too many attempts. Access is blocked for a while.",
    429: "Too many attempts. Wait a minute, then try again.",
  };

  // nginx does not show the gate a request's body, and URLs are logged, so the password goes in a header.
  async function refusal() {
    if (!navigator.cookieEnabled) return "Logging in needs cookies. Allow them for this site, then try again.";
    const headers = { "X-Inline-Password": encodeURIComponent(field.value) };
    const answer = await fetch(location.href, { headers, cache: "no-store", redirect: "error" }).catch(() => ({}));
    if (answer.status === 204) return "";
    return REFUSALS[answer.status] || "The password could not be checked. Try again in a moment.";
  }

  form.onsubmit = async function (event) {
    event.preventDefault();
    if (submit.getAttribute("aria-disabled")) return;
    submit.setAttribute("aria-disabled", "true");
    status.textContent = "";
    status.textContent = await refusal();
    if (!status.textContent) return location.reload();
    submit.removeAttribute("aria-disabled");
    field.focus();
    field.select();
  };
  form.hidden = false;
  plain.hidden = window.isSecureContext;
  field.focus();
})();
