"""A guest's web server, and what its page can and cannot do in a real browser."""

from playwright.sync_api import expect

SERVE = """
import tornado.web, tornado.websocket
heard = []
class Page(tornado.web.RequestHandler):
    def get(self, path):
        heard.append(f"{self.request.uri} {self.request.headers}")
        self.set_header("Set-Cookie", "planted=1; Path=/")
        self.set_header("Clear-Site-Data", '"cookies", "storage"')
        if path == "a.js":
            self.set_header("Content-Type", "text/javascript")
            self.finish('''
                const socket = new WebSocket(`ws://${location.host}/echo`);
                socket.onopen = () => socket.send("there and back");
                socket.onmessage = ({ data }) => document.body.append(data);''')
        else:
            self.finish('<!doctype html><body><script type="module" src="/a.js"></script>')
class Echo(tornado.websocket.WebSocketHandler):
    def on_message(self, message):
        heard.append(str(self.request.headers))
        self.write_message(message)
served = tornado.web.Application([("/echo", Echo), ("/(.*)", Page)]).listen(8050, "127.0.0.1")
"""
# It goes around the adapter, which is no defence: a worker has the browser's own fetch.
REACH = """async (jupyter) => {
  delete document.cookie;
  const tried = (work) => Promise.resolve().then(work).then(String, () => "refused");
  const api = jupyter + "api/contents";
  const send = (method, url, body) => new Promise((resolve, reject) => {
    const worker = new Worker(URL.createObjectURL(new Blob([`
      fetch("${url}", { method: "${method}", body: ${body}, credentials: "include" })
        .then((it) => it.text()).then(postMessage, () => postMessage(null))`])));
    worker.onmessage = ({ data }) => (data === null ? reject() : resolve(data));
  });
  await tried(() => (document.cookie = "tossed=1; Path=/; Domain=localhost"));
  return {
    origin: window.origin,
    seen: [document.referrer, location.href, await tried(() => document.cookie)].join(),
    frame: await tried(() => (parent === window ? Promise.reject() : parent.document.cookie)),
    read: await tried(() => send("GET", api, null)),
    write: await tried(() => send("POST", api, "'{}'")),
    events: await tried(() => new Promise((resolve, reject) => {
      const Plain = WebSocket.prototype.constructor;
      const socket = new Plain(jupyter.replace("http", "ws") + "api/events/subscribe");
      Object.assign(socket, { onopen: resolve, onerror: reject });
    })),
  };
}"""
COUNT_FILES = """async (jupyter) => {
  const headers = { "X-XSRFToken": document.cookie.match(/_xsrf=([^;]*)/)[1] };
  return (await (await fetch(jupyter + "api/contents", { headers })).json()).content.length;
}"""


def guest_frame(tab):
    expect(tab.frame_locator("iframe").locator("body")).to_have_text("there and back")
    return tab.main_frame.child_frames[0]


def check_confined(frame, jupyter, heard, token="no token"):
    """`jupyter` is the server's URL, and `heard` gives all that the guest has been sent."""
    context = frame.page.context
    own = next(page for page in context.pages if page.url.startswith(f"{jupyter}lab"))
    before = own.evaluate(COUNT_FILES, jupyter)

    reached = frame.evaluate(REACH, jupyter)

    assert not jupyter.startswith(f"{reached.pop('origin')}/")
    seen = reached.pop("seen") + heard()
    assert reached == dict.fromkeys(("frame", "read", "write", "events"), "refused")
    assert own.evaluate(COUNT_FILES, jupyter) == before  # and the login is still there
    cookies = {each["name"]: each["value"] for each in context.cookies(jupyter)}
    assert "_xsrf" in cookies and not cookies.keys() & {"planted", "tossed"}
    assert "/a.js" in seen and not [each for each in (token, *cookies.values()) if each in seen]
