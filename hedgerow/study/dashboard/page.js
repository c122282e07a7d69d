// Fetches this page again and swaps in the parts that changed. The server has escaped every text in them.
const contact = document.getElementById("contact");
let heard = new Date();

function inUse(part) {
  const selection = getSelection();
  return !selection.isCollapsed && part.contains(selection.anchorNode);
}

function show(fresh) {
  const [ours, theirs] = [document, fresh].map((page) => [...page.querySelectorAll("[data-live]")]);
  if (ours.length !== theirs.length) return document.querySelector("main").replaceWith(fresh.querySelector("main"));
  ours.forEach((part, place) => {
    if (part.isEqualNode(theirs[place]) || inUse(part)) return;
    const focused = part.contains(document.activeElement) && document.activeElement.href;
    part.replaceWith(theirs[place]);
    [...theirs[place].querySelectorAll("a")].find((link) => link.href === focused)?.focus({ preventScroll: true });
  });
}

async function refresh() {
  const started = performance.now();
  let trouble = "";
  try {
    if (!document.hidden) {
      const reply = await fetch(location.href, { signal: AbortSignal.timeout(30000) });
      const text = await reply.text();
      if (reply.ok) {
        show(new DOMParser().parseFromString(text.slice(text.indexOf("<main>")), "text/html"));
        heard = new Date();
      } else trouble = reply.status === 403 ? `The dashboard has been restarted. ${text}` : text;
    }
  } catch {
    trouble = "The dashboard does not answer.";
  }
  contact.hidden = !trouble;
  contact.textContent = trouble && `${trouble} This is the run as of ${heard.toLocaleTimeString()}.`;
  // The dashboard shares its host with the server, so a large run is asked about less often.
  setTimeout(refresh, Math.min(Math.max(1000, 5 * (performance.now() - started)), 10000));
}

setTimeout(refresh, 1000);
