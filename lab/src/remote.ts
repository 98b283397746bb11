/** The latest copy of something that the server holds, or the reason why there is none. */
export class Remote<T> {
  value: T | null = null;
  error: string | null = null;
  private stale = false;
  private loading: Promise<void> | null = null;

  constructor(
    private readonly fetch: () => Promise<T>,
    private readonly onChanged: () => void,
  ) {}

  /** One request at a time, so that answers keep their order and a flood of events costs little. */
  refresh(): Promise<void> {
    this.stale = true;
    return (this.loading ??= this.load());
  }

  /** For a value that is known to be out of date, and costly to fetch. */
  clear(): void {
    [this.value, this.error] = [null, null];
    this.onChanged();
  }

  private async load(): Promise<void> {
    while (this.stale) {
      this.stale = false;
      try {
        [this.value, this.error] = [await this.fetch(), null];
      } catch (error) {
        [this.value, this.error] = [null, (error as Error).message];
      }
      this.onChanged();
    }
    this.loading = null;
  }
}
