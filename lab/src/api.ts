/** The server extension's REST routes. */

import { URLExt } from "@jupyterlab/coreutils";
import { ServerConnection } from "@jupyterlab/services";

export type State = "running" | "paused" | "suspended" | "exited";

export interface Description {
  profile: string;
  state: State;
  vmm: string;
  emulated: boolean;
  busy: boolean;
  undo: boolean;
  draft: boolean;
  /** It runs a cell that was running in the snapshot that it came from. */
  rewound_cell: boolean;
}

export interface Snapshot {
  id: string;
  name: string | null;
  created: string;
  size: number;
}

export interface EndedSnapshot extends Snapshot {
  kernel: string;
  path: string;
}

export interface CellRun {
  id: string;
  line: string;
  time: string;
  count: number | null;
}

/** Cells that go back together. */
export interface Step {
  snapshot: string | null;
  cells: CellRun[];
  files: string[];
  file_count: number;
  hosts: string[];
}

export interface Past {
  steps: Step[];
  forgotten: CellRun[];
  can_redo: boolean;
}

export interface Rewound {
  undo: string;
  cells?: CellRun[];
  files?: string[];
  warnings?: string[];
}

export interface Change {
  path: string;
  kind: string;
  diff: string | null;
  conflict: boolean;
}

export interface Run {
  id: string;
  cell: string;
  code: string;
  count: number | null;
  state: "queued" | "running" | "input" | "ended";
  end: number;
}

export interface Output {
  type: string;
  content: { wait?: boolean; transient?: { display_id?: string } };
}

export interface Blocked {
  time: string;
  what: string;
  reason: string;
  rule: string | null;
  allowable: boolean;
  count: number;
}

export interface Folder {
  path: string;
  write: boolean;
  /** If not, the kernel has only tried to use it. */
  shared: boolean;
  refusal: string | null;
}

export interface Secret {
  name: string;
  stored: boolean;
  uses: { profile: string; hosts: string[] }[];
}

const NO_EXTENSION =
  "This Jupyter server does not run the space-kernels extension. " +
  "Check `jupyter server extension list`, and restart the server.";
export const NO_SERVER = "The Jupyter server does not answer. Check that it is running.";

class Routes {
  constructor(
    protected readonly settings: ServerConnection.ISettings,
    private readonly prefix: string,
  ) {}

  protected async request<T>(method: string, route: string, body?: object): Promise<T> {
    const base = URLExt.join(this.settings.baseUrl, "space-kernels/api", this.prefix);
    const url = route ? `${base}/${route}` : base;
    const init = { method, body: body && JSON.stringify(body) };
    const response = await ServerConnection.makeRequest(url, init, this.settings).catch(() => {
      throw new Error(NO_SERVER);
    });
    if (response.ok) {
      return response.status === 204 ? (undefined as T) : response.json();
    }
    if (response.status === 404 && !response.headers.get("Content-Type")?.includes("json")) {
      throw new Error(NO_EXTENSION);
    }
    throw await ServerConnection.ResponseError.create(response);
  }
}

export class SecretsApi extends Routes {
  constructor(settings: ServerConnection.ISettings) {
    super(settings, "secrets");
  }

  list(): Promise<Secret[]> {
    return this.request("GET", "");
  }

  set(name: string, value: string): Promise<void> {
    return this.request("PUT", encodeURIComponent(name), { value });
  }

  remove(name: string): Promise<void> {
    return this.request("DELETE", encodeURIComponent(name));
  }
}

export class SnapshotsApi extends Routes {
  constructor(settings: ServerConnection.ISettings) {
    super(settings, "snapshots");
  }

  ended(): Promise<EndedSnapshot[]> {
    return this.request("GET", "");
  }

  async wasBusy(id: string): Promise<boolean> {
    return (await this.request<{ busy: boolean }>("GET", id)).busy;
  }

  rename(id: string, name: string): Promise<Snapshot> {
    return this.request("PATCH", id, { name });
  }

  remove(id: string): Promise<void> {
    return this.request("DELETE", id);
  }

  open(id: string, interrupt: boolean): Promise<{ path: string }> {
    return this.request("POST", `${id}/open`, { interrupt });
  }
}

export class KernelApi extends Routes {
  constructor(id: string, settings: ServerConnection.ISettings) {
    super(settings, `kernels/${encodeURIComponent(id)}`);
    this.store = new SnapshotsApi(settings);
  }

  readonly store: SnapshotsApi;

  describe(): Promise<Description> {
    return this.request("GET", "");
  }

  snapshots(): Promise<Snapshot[]> {
    return this.request("GET", "snapshots");
  }

  async blocked(): Promise<Blocked[]> {
    return (await this.request<{ blocked: Blocked[] }>("GET", "egress")).blocked;
  }

  folders(): Promise<Folder[]> {
    return this.request("GET", "folders");
  }

  suspend(): Promise<Description> {
    return this.request("POST", "suspend");
  }

  resume(): Promise<Description> {
    return this.request("POST", "resume");
  }

  checkpoint(name: string): Promise<Snapshot> {
    return this.request("POST", "snapshots", { name });
  }

  rollback(snapshot: string, files: boolean, interrupt: boolean): Promise<Rewound> {
    return this.request("POST", "rollback", { snapshot, files, interrupt });
  }

  fork(snapshot: string | undefined, interrupt: boolean): Promise<{ path: string }> {
    return this.request("POST", "fork", { snapshot, interrupt });
  }

  timeline(): Promise<Past> {
    return this.request("GET", "timeline");
  }

  undo(): Promise<Rewound> {
    return this.request("POST", "undo");
  }

  redo(): Promise<Rewound> {
    return this.request("POST", "redo");
  }

  changes(): Promise<Change[]> {
    return this.request("GET", "changes");
  }

  apply(
    paths: string[],
  ): Promise<{ paths: string[]; refused: Record<string, string>; kept: string[] }> {
    return this.request("POST", "apply", { paths });
  }

  runs(): Promise<Run[]> {
    return this.request("GET", "runs");
  }

  output(run: string, first: number): Promise<{ messages: Output[]; next: number }> {
    return this.request("GET", `runs/${encodeURIComponent(run)}?first=${first}`);
  }

  saved(runs: string[]): Promise<void> {
    return this.request("POST", "saved", { runs });
  }

  allow(rule: string): Promise<void> {
    return this.request("POST", "egress", { allow: rule });
  }

  openPort(port: number): Promise<{ page: string }> {
    return this.request("POST", "ports", { port });
  }

  share(folder: string, write: boolean): Promise<{ path: string }> {
    return this.request("POST", "folders", { folder, write });
  }
}
