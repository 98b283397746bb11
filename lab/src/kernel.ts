import { Blocked, Change, Description, Folder, KernelApi, Past, Snapshot } from "./api";
import { Remote } from "./remote";

/** What the page knows of one microVM kernel. */
export class SpaceKernel {
  readonly description: Remote<Description>;
  readonly snapshots: Remote<Snapshot[]>;
  readonly past: Remote<Past>;
  /** Asked for only by the user, since it wakes the kernel. */
  readonly changes: Remote<Change[]>;
  readonly blocked: Remote<Blocked[]>;
  readonly folders: Remote<Folder[]>;
  /** Those that this page has opened. */
  readonly ports = new Set<number>();
  /** What this page is waiting for, such as "Suspending". */
  activity: string | null = null;
  private lookAgain = 0;

  constructor(
    readonly api: KernelApi,
    private readonly onChanged: () => void,
  ) {
    this.description = new Remote(
      () => api.describe(),
      () => this.described(),
    );
    this.past = new Remote(() => api.timeline(), onChanged);
    this.changes = new Remote(() => api.changes(), onChanged);
    this.snapshots = new Remote(() => api.snapshots(), onChanged);
    this.blocked = new Remote(() => api.blocked(), onChanged);
    this.folders = new Remote(() => api.folders(), onChanged);
  }

  private described(): void {
    clearTimeout(this.lookAgain);
    if (this.description.value?.rewound_cell) {
      // No page asked for that cell, so none hears of its end.
      this.lookAgain = window.setTimeout(() => void this.description.refresh(), 1000);
    }
    this.onChanged();
  }

  get isReady(): boolean {
    return this.description.value !== null && this.activity === null;
  }

  async refresh(): Promise<void> {
    const parts = [this.description, this.snapshots, this.past, this.blocked, this.folders];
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
