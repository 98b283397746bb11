/** Shows what cells did while this page was closed, or cut off from the server. */

import type { CodeCell } from "@jupyterlab/cells";
import { NotebookPanel } from "@jupyterlab/notebook";
import { Kernel, KernelMessage } from "@jupyterlab/services";

import { KernelApi, Output, Run } from "./api";
import { SpaceKernels } from "./kernels";

const POLL_MS = 500;
const NEEDS_INPUT = {
  output_type: "stream",
  name: "stderr",
  text: "\nThis cell waits for input from the page that ran it. Interrupt it, and run it again.\n",
};

export function codeCells(notebook: NotebookPanel): CodeCell[] {
  const cells = notebook.isDisposed ? [] : notebook.content.widgets;
  return cells.filter((cell): cell is CodeCell => cell.model?.type === "code");
}

/** One run, drawn from its start. It replaces what the cell shows, so nothing appears twice. */
class Replay {
  private next = 0;
  private hasAsked = false;
  private readonly displays = new Map<string, number[]>();

  constructor(readonly cell: CodeCell) {
    cell.model.outputs.clear();
    cell.model.trusted = true;
  }

  async catchUp(api: KernelApi, run: Run, isWanted: () => boolean): Promise<void> {
    while (this.next < run.end) {
      const page = await api.output(run.id, this.next);
      if (!isWanted()) {
        return;
      }
      page.messages.forEach((message) => this.draw(message));
      this.next = page.next;
    }
    const { model } = this.cell;
    if (run.state === "input" && !this.hasAsked) {
      this.hasAsked = true;
      model.outputs.add(NEEDS_INPUT);
    }
    model.executionCount = run.state === "ended" ? run.count : null;
    model.executionState = run.state === "ended" ? "idle" : "running";
  }

  private draw({ type, content: { transient, ...content } }: Output): void {
    const { outputs } = this.cell.model;
    const id = transient?.display_id;
    if (type === "clear_output") {
      outputs.clear(content.wait);
      this.displays.clear();
    } else if (type === "update_display_data") {
      for (const index of this.displays.get(id ?? "") ?? []) {
        outputs.set(index, { ...content, output_type: "display_data" });
      }
    } else {
      const count = outputs.add({ ...content, output_type: type });
      if (id) {
        this.displays.set(id, [...(this.displays.get(id) ?? []), count - 1]);
      }
    }
  }
}

export class MissedRuns {
  /** Requests of this page that have not ended, and whether it has heard all of each so far. */
  private readonly own = new Map<string, boolean>();
  /** Runs that the page shows whole, and those of them that the notebook's file lacks. */
  private readonly shown = new Set<string>();
  private readonly unsaved = new Set<string>();
  private readonly latestByCell = new Map<string, string>();
  private readonly replays = new Map<string, Replay>();
  private turn = Promise.resolve();
  private timer = 0;

  constructor(
    private readonly notebook: NotebookPanel,
    private readonly kernels: SpaceKernels,
  ) {
    const { context, sessionContext: session } = notebook;
    session.kernelChanged.connect((_, { newValue }) => this.follow(newValue));
    session.connectionStatusChanged.connect((_, status) => {
      if (status === "connected") {
        this.catchUpSoon();
      } else {
        this.own.forEach((_, id) => this.own.set(id, false));
      }
    });
    let saving: string[] = [];
    context.saveState.connect((_, state) => {
      if (state === "started") {
        saving = [...this.unsaved];
      } else if (state === "completed" && saving.length > 0) {
        saving.forEach((id) => this.unsaved.delete(id));
        kernels.of(notebook)?.api.saved(saving).catch(console.warn);
      }
    });
    this.follow(session.session?.kernel ?? null);
  }

  private follow(connection: Kernel.IKernelConnection | null): void {
    connection?.anyMessage.connect((_, { msg, direction }) => {
      const parent = (msg.parent_header as KernelMessage.IHeader).msg_id;
      if (direction === "send" && msg.header.msg_type === "execute_request") {
        this.own.set(msg.header.msg_id, true);
        this.latestByCell.set(String(msg.metadata.cellId), msg.header.msg_id);
      } else if (KernelMessage.isStatusMsg(msg) && msg.content.execution_state === "idle") {
        if (this.own.get(parent)) {
          this.finish(parent);
        }
      }
    });
    this.catchUpSoon();
  }

  private finish(id: string): void {
    this.own.delete(id);
    this.replays.delete(id);
    this.shown.add(id);
    this.unsaved.add(id);
  }

  private catchUpSoon(): void {
    clearTimeout(this.timer);
    this.turn = this.turn.then(async () => {
      await this.notebook.context.ready;
      const api = this.kernels.of(this.notebook)?.api;
      // After a failure it is the next connection that asks again, unless a cell is being drawn.
      await (api && this.catchUp(api).catch(console.warn));
      if (api && this.replays.size > 0) {
        clearTimeout(this.timer);
        this.timer = window.setTimeout(() => this.catchUpSoon(), POLL_MS);
      }
    });
  }

  private async catchUp(api: KernelApi): Promise<void> {
    const asked = new Map(this.latestByCell);
    const runs = await api.runs();
    for (const [id, { cell }] of this.replays) {
      if (!runs.some((run) => run.id === id)) {
        this.replays.delete(id);
        if (!cell.isDisposed && !this.own.has(this.latestByCell.get(cell.model.id) ?? "")) {
          cell.model.executionState = "idle";
        }
      }
    }
    for (const run of runs) {
      const isWanted = () => this.latestByCell.get(run.cell) === asked.get(run.cell);
      const cell = codeCells(this.notebook).find((each) => each.model.id === run.cell);
      if (cell && isWanted() && this.isMissed(run, cell)) {
        const replay = await this.replayOf(run, cell);
        await replay.catchUp(api, run, isWanted);
      }
      if (this.replays.has(run.id) && (run.state === "ended" || !cell)) {
        this.finish(run.id);
      }
    }
  }

  private isMissed(run: Run, { model }: CodeCell): boolean {
    if (this.shown.has(run.id) || this.own.get(run.id)) {
      return false;
    }
    // An edit that was never saved has run, and its output does not belong under this code.
    const isSameCode = model.sharedModel.getSource().startsWith(run.code);
    return isSameCode || model.executionCount === null;
  }

  private async replayOf(run: Run, cell: CodeCell): Promise<Replay> {
    let replay = this.replays.get(run.id);
    if (replay?.cell !== cell) {
      if (this.own.delete(run.id)) {
        cell.outputArea.future?.dispose();
        await new Promise((resolve) => setTimeout(resolve)); // Lab now resets the cell's prompt
      }
      this.replays.set(run.id, (replay = new Replay(cell)));
    }
    return replay;
  }
}
