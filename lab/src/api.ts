/** The server extension's REST routes. */

import { URLExt } from "@jupyterlab/coreutils";
import { ServerConnection } from "@jupyterlab/services";

export type State = "running" | "paused" | "suspended" | "exited";

export interface Description {
  profile: string;
  state: State;
  vmm: string;
  emulated: boolean;
}

export interface Snapshot {
  id: string;
  name: string | null;
  created: string;
  size: number;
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
const NO_SERVER = "The Jupyter server does not answer. Check that it is running.";

class Routes {
  constructor(
    protected readonly settings: ServerConnection.ISettings,
    private readonly prefix: string,
  ) {}

  protected async request<T>(method: string, route: string, body?: object): Promise<T> {
    const url = URLExt.join(this.settings.baseUrl, "space-kernels/api", this.prefix, route);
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

export class KernelApi extends Routes {
  constructor(id: string, settings: ServerConnection.ISettings) {
    super(settings, `kernels/${encodeURIComponent(id)}`);
  }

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

  rollback(snapshot: string): Promise<{ undo: string }> {
    return this.request("POST", "rollback", { snapshot });
  }

  fork(snapshot?: string): Promise<{ path: string }> {
    return this.request("POST", "fork", { snapshot });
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
