// What both pages do once the visitor has passed: ask again for what was refused.
//
// Whatever this page asks for reaches the origin as the site's own request, with every cookie. So a form is
// sent again only if it came from the site itself, and another site's link is followed from a sandboxed
// frame, which the browser also takes for another site.
const part = name => document.getElementById("inline-" + name);
const request = document.getElementById("inline").dataset;
const bare = origin => origin.replace("//www.", "//");
const isOwn = ["same", "hidden"].includes(request.sender) || bare(request.sender) === bare(location.origin);
const isForm = request.method !== "GET";
const attempt = probe => { try { return probe(); } catch (error) { return ""; } };
const isEmbedded = !attempt(() => top.location.href);
const address = location.href;
// This makes the browser forget the form, so that no reload can send it, whoever asks for one.
if (isForm && !isOwn) history.replaceState(null, "", address);
// A form that named no sender must not gain one.
if (request.sender === "hidden") {
  document.head.append(Object.assign(document.createElement("meta"), { name: "referrer", content: "no-referrer" }));
}

function say(message, style = "") {
  part("status").className = "note " + style;
  part("status").textContent = message;
}

function offerButton(textContent, onclick) {
  Object.assign(part("button"), { textContent, onclick, hidden: part("way-on").hidden = false });
}

function offerLink(textContent, href, target = "") {
  Object.assign(part("link"), { textContent, href, target, hidden: part("way-on").hidden = false });
}

function askForCookies(who) {
  if (!isEmbedded) return say(`${who} needs cookies. Allow them for this site, then try again.`, "bad");
  say(`${who} needs cookies, which your browser withholds while another site shows this page.`, "bad");
  offerLink("Open it in a new tab", isForm ? "/" : address, "_blank");
}

// The page stays while an answer is slow, and for good if it is a download. So once the request has left, the
// address is put back and a form is forgotten: no reload can then send it twice.
function settle() {
  addEventListener("beforeunload", () => setTimeout(() => history.replaceState(null, "", address)));
}

// Going to the same address again would only scroll, if it has a fragment, so first step aside to another.
// That becomes the Referer, so it is the page that linked here, or else the front page.
function stepAside() {
  if (!address.includes("#")) return;
  const front = location.origin + "/";
  const isOther = each => each.startsWith(front) && each !== address.split("#")[0];
  history.replaceState(null, "", [document.referrer, front, front + "?"].find(isOther));
  settle();
}

function follow() {
  stepAside();
  location.replace(address);
}

function followAsAnotherSite() {
  stepAside();
  const script = document.createElement("script"), frame = document.createElement("iframe");
  script.dataset.url = address;
  script.textContent = request.leave;
  frame.setAttribute("sandbox", "allow-scripts allow-top-navigation allow-downloads");
  Object.assign(frame, { srcdoc: script.outerHTML, hidden: true });
  document.body.append(frame);
  // For a browser that lets no frame do that.
  setTimeout(offerButton, 3000, "Continue", follow);
}

// `mayGoBack` says whether another site's form would get through if it were sent once more.
function resume(mayGoBack) {
  if (!isForm) return isOwn || top !== self ? follow() : followAsAnotherSite();
  if (isOwn) {
    say("Your form is on its way; if your browser asks, say yes once." +
      " This page may stay, as for a download.");
    settle();
    return location.reload();
  }
  part("title").textContent = "Your form was not sent";
  part("lead").textContent = "It seems to come from another site, so it was not passed on for you. " +
    (mayGoBack ? "If you meant to send it, go back and send it again." : "Use this site's own form instead.");
  say("");
  if (mayGoBack && history.length > 1) offerButton("Go back", () => history.back());
  offerLink("Continue to " + location.hostname, "/");
}
