/** A terminal inside a kernel's VM. It needs none of the server's own terminals. */

import { JupyterFrontEnd } from "@jupyterlab/application";
import { MainAreaWidget } from "@jupyterlab/apputils";
import { URLExt } from "@jupyterlab/coreutils";
import { NotebookPanel } from "@jupyterlab/notebook";
import { ServerConnection, Terminal as Session } from "@jupyterlab/services";
import { Terminal } from "@jupyterlab/terminal";
import { terminalIcon } from "@jupyterlab/ui-components";
import { Signal } from "@lumino/signaling";

/** One shell, which ends with its socket. */
class Connection implements Session.ITerminalConnection {
  readonly messageReceived = new Signal<this, Session.IMessage>(this);
  readonly connectionStatusChanged = new Signal<this, Session.ConnectionStatus>(this);
  readonly disposed = new Signal<this, void>(this);
  readonly model: Session.IModel;
  connectionStatus: Session.ConnectionStatus = "connecting";
  isDisposed = false;
  private socket: WebSocket | null = null;

  constructor(
    readonly name: string,
    readonly serverSettings: ServerConnection.ISettings,
  ) {
    this.model = { name };
  }

  connect(kernel: string): void {
    const { wsUrl, token, appendToken, WebSocket } = this.serverSettings;
    const query = appendToken && token ? `?token=${encodeURIComponent(token)}` : "";
    const url = URLExt.join(wsUrl, "space-kernels/terminals", encodeURIComponent(kernel));
    this.socket = new WebSocket(url + query);
    this.socket.onopen = () => this.become("connected");
    this.socket.onclose = () => {
      this.messageReceived.emit({ type: "disconnect" });
      this.become("disconnected");
    };
    this.socket.onmessage = ({ data }) => {
      const [type, ...content] = JSON.parse(data);
      if (type === "stdout") {
        this.messageReceived.emit({ type, content });
      } else {
        this.disposed.emit(); // the shell has exited. After an error, the tab stays open.
      }
    };
  }

  private become(status: Session.ConnectionStatus): void {
    this.connectionStatusChanged.emit((this.connectionStatus = status));
  }

  send({ type, content = [] }: Session.IMessage): void {
    if (this.connectionStatus === "connected") {
      this.socket?.send(JSON.stringify([type, ...content]));
    }
  }

  async reconnect(): Promise<void> {}

  async shutdown(): Promise<void> {
    this.dispose();
  }

  dispose(): void {
    this.isDisposed = true;
    this.socket?.close();
    Signal.clearData(this);
  }
}

export async function openTerminal(app: JupyterFrontEnd, notebook: NotebookPanel): Promise<void> {
  const connection = new Connection(notebook.title.label, app.serviceManager.serverSettings);
  const content = new Terminal(connection, { theme: "inherit", shutdownOnClose: true });
  const widget = new MainAreaWidget({ content, reveal: content.ready });
  content.title.icon = terminalIcon;
  widget.disposed.connect(() => connection.dispose());
  app.shell.add(widget, "main", { mode: "split-bottom", ref: notebook.id });
  await content.ready;
  connection.connect(notebook.sessionContext.session?.kernel?.id ?? "");
  app.shell.activateById(widget.id);
}
