import { Blocked, Description, Folder, KernelApi, Snapshot } from "./api";
import { Remote } from "./remote";

/** What the page knows of one microVM kernel. */
export class SpaceKernel {
  readonly description: Remote<Description>;
  readonly snapshots: Remote<Snapshot[]>;
  readonly blocked: Remote<Blocked[]>;
  readonly folders: Remote<Folder[]>;
  /** Those that this page has opened. */
  readonly ports = new Set<number>();
  /** What this page is waiting for, such as "Suspending". */
  activity: string | null = null;

  constructor(
    private readonly api: KernelApi,
    private readonly onChanged: () => void,
  ) {
    this.description = new Remote(() => api.describe(), onChanged);
    this.snapshots = new Remote(() => api.snapshots(), onChanged);
    this.blocked = new Remote(() => api.blocked(), onChanged);
    this.folders = new Remote(() => api.folders(), onChanged);
  }

  get isReady(): boolean {
    return this.description.value !== null && this.activity === null;
  }

  async refresh(): Promise<void> {
    const parts = [this.description, this.snapshots, this.blocked, this.folders];
    await Promise.all(parts.map((it) => it.refresh()));
  }

  async perform<T>(activity: string, work: (api: KernelApi) => Promise<T>): Promise<T> {
    if (this.activity) {
      throw new Error(`The kernel is still ${this.activity.toLowerCase()}. Try again after that.`);
    }
    this.activity = activity;
    this.onChanged();
    try {
      return await work(this.api);
    } finally {
      await this.refresh();
      this.activity = null;
      this.onChanged();
    }
  }
}
