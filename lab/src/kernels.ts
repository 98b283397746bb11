import { Notification } from "@jupyterlab/apputils";
import { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import { Kernel, ServiceManager } from "@jupyterlab/services";
import { Signal } from "@lumino/signaling";

import { KernelApi } from "./api";
import { Subscriber } from "./events";
import { SpaceKernel } from "./kernel";

const PROVISIONER = "space-provisioner";

function connectionOf(notebook: NotebookPanel | null): Kernel.IKernelConnection | null {
  return notebook?.sessionContext.session?.kernel ?? null;
}

/** The microVM kernels of the open notebooks, kept up to date. */
export class SpaceKernels implements Subscriber {
  readonly changed = new Signal<this, void>(this);
  readonly folderWanted = new Signal<this, SpaceKernel>(this);
  readonly stopped = new Signal<this, void>(this);
  private byId = new Map<string, SpaceKernel>();

  constructor(
    private readonly notebooks: INotebookTracker,
    private readonly services: ServiceManager.IManager,
  ) {
    notebooks.forEach((notebook) => this.follow(notebook));
    notebooks.widgetAdded.connect((_, notebook) => this.follow(notebook));
    notebooks.currentChanged.connect(() => this.changed.emit());
    services.kernelspecs.specsChanged.connect(() => this.reconcile());
    this.reconcile();
  }

  /** Null if the notebook has no kernel, or one of another kind. */
  of(notebook: NotebookPanel | null): SpaceKernel | null {
    return this.byId.get(connectionOf(notebook)?.id ?? "") ?? null;
  }

  onEvent(id: string, action: string): void {
    const kernel = this.byId.get(id);
    if (action === "rolled_back") {
      kernel?.changes.clear();
    } else if (action === "stopped") {
      this.stopped.emit();
    }
    if (action === "draft_kept") {
      const text = "A kernel has ended with changes that were not applied. They are kept";
      Notification.warning(`${text}: see the kernel's side panel.`, { autoClose: false });
    } else if (kernel && action === "folder_wanted") {
      void kernel.folders.refresh().then(() => this.folderWanted.emit(kernel));
    } else {
      void (action === "blocked" ? kernel?.blocked : kernel)?.refresh();
    }
  }

  onConnected(): void {
    this.byId.forEach((kernel) => void kernel.refresh());
    // Lab gives up on a kernel after two minutes without a server, but ours outlive the server.
    for (const connection of this.connections()) {
      if (connection.connectionStatus === "disconnected") {
        connection.reconnect().catch(console.warn);
      }
    }
  }

  onDisconnected(): void {
    this.byId.forEach((kernel) => void kernel.description.refresh());
  }

  private follow(notebook: NotebookPanel): void {
    const session = notebook.sessionContext;
    session.kernelChanged.connect(() => this.reconcile());
    session.connectionStatusChanged.connect((_, status) => {
      const kernel = this.of(notebook);
      void (status === "connected" ? kernel : kernel?.description)?.refresh();
    });
    notebook.context.pathChanged.connect(() => this.changed.emit());
    notebook.disposed.connect(() => this.reconcile());
    this.reconcile();
  }

  private reconcile(): void {
    const ids = new Set(this.connections().map((connection) => connection.id));
    this.byId = new Map([...ids].map((id) => [id, this.byId.get(id) ?? this.load(id)]));
    this.changed.emit();
  }

  private load(id: string): SpaceKernel {
    const api = new KernelApi(id, this.services.serverSettings);
    const kernel = new SpaceKernel(api, () => this.changed.emit());
    void kernel.refresh();
    return kernel;
  }

  private connections(): Kernel.IKernelConnection[] {
    return this.notebooks
      .filter((notebook) => !notebook.isDisposed)
      .flatMap((notebook) => connectionOf(notebook) ?? [])
      .filter((connection) => this.isOurs(connection.name));
  }

  private isOurs(name: string): boolean {
    const spec = this.services.kernelspecs.specs?.kernelspecs[name];
    if (!spec) {
      return name.startsWith("space-"); // a kernel can outlive its profile
    }
    const provisioner = spec.metadata?.kernel_provisioner as { provisioner_name?: string } | null;
    return provisioner?.provisioner_name === PROVISIONER;
  }
}
