// Runs first in a guest's page, which may have no storage, and lie under a prefix unknown to it.
(() => {
  // Where the browser denies these, even a look throws. The stand-ins last until the page is left.
  const standIn = (owner, name, descriptor) => {
    try {
      owner[name];
    } catch {
      Object.defineProperty(owner, name, descriptor);
    }
  };
  for (const name of ["localStorage", "sessionStorage"]) {
    const value = Object.create({
      getItem: (key) => (Object.hasOwn(value, key) ? value[key] : null),
      setItem: (key, text) => void (value[key] = String(text)),
      removeItem: (key) => void delete value[key],
      clear: () => Object.keys(value).forEach(value.removeItem),
      key: (index) => Object.keys(value)[index] ?? null,
      get length() {
        return Object.keys(value).length;
      },
    });
    standIn(window, name, { value });
  }
  standIn(document, "cookie", { get: () => "", set() {} });

  const prefix = location.pathname.match(/^.*?\/space-kernels\/pages\/\w+/)?.[0];
  if (!prefix) return;
  const moved = (address) => {
    const url = URL.canParse(address, document.baseURI) && new URL(address, document.baseURI);
    if (!url || url.host !== location.host || url.pathname.startsWith(prefix)) return address;
    url.pathname = prefix + url.pathname;
    return url.href;
  };

  const { fetch } = window;
  window.fetch = (what, ...rest) => {
    if (!(what instanceof Request)) return fetch(moved(what), ...rest);
    if (moved(what.url) === what.url) return fetch(what, ...rest);
    const { method, headers, signal } = what;
    const send = (body) =>
      fetch(moved(what.url), {
        method,
        headers,
        signal,
        body: body.size ? body : null,
        ...rest[0],
      });
    return what.blob().then(send);
  };
  const { open } = XMLHttpRequest.prototype;
  XMLHttpRequest.prototype.open = function (method, url, ...rest) {
    return open.call(this, method, moved(url), ...rest);
  };
  for (const name of ["WebSocket", "EventSource"]) {
    const construct = (kind, [url, ...rest], to) =>
      Reflect.construct(kind, [moved(url), ...rest], to);
    window[name] = new Proxy(window[name], { construct });
  }
  const loaders = [HTMLScriptElement, HTMLLinkElement, HTMLImageElement, HTMLIFrameElement];
  for (const { prototype } of [...loaders, HTMLMediaElement]) {
    const name = "src" in prototype ? "src" : "href";
    const { get, set } = Object.getOwnPropertyDescriptor(prototype, name);
    Object.defineProperty(prototype, name, {
      get,
      set(url) {
        set.call(this, url && moved(url));
      },
    });
    prototype.setAttribute = function (key, value) {
      Element.prototype.setAttribute.call(this, key, key === name && value ? moved(value) : value);
    };
  }
})();
