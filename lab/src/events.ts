/** The server's events about our kernels. */

import { EventManager, ServerConnection } from "@jupyterlab/services";

const SCHEMA = "https://space-kernels.invalid/events/kernel/v1";

export interface Subscriber {
  onEvent(kernel: string, action: string): void;
  /** Whatever happened before this, as while the server was down, was not reported. */
  onConnected(): void;
  onDisconnected(): void;
}

export function subscribe(settings: ServerConnection.ISettings, subscriber: Subscriber): void {
  // Lab's shared event manager reconnects without saying so, hence one of our own.
  class ReportingSocket extends settings.WebSocket {
    constructor(url: string | URL, protocols?: string | string[]) {
      super(url, protocols);
      this.addEventListener("open", () => subscriber.onConnected());
      this.addEventListener("close", () => subscriber.onDisconnected());
    }
  }
  const events = new EventManager({ serverSettings: { ...settings, WebSocket: ReportingSocket } });
  events.stream.connect((_, event) => {
    if (event.schema_id === SCHEMA) {
      subscriber.onEvent(String(event.kernel_id), String(event.action));
    }
  });
}
