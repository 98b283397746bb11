/** Undo and redo, and the marks on cells that the kernel has forgotten. */

import { Dialog, Notification, showDialog } from "@jupyterlab/apputils";
import { INotebookTracker, NotebookActions, NotebookPanel } from "@jupyterlab/notebook";

import { listed, reportingFailure, showWarnings } from "./actions";
import { Rewound } from "./api";
import { counted } from "./format";
import { SpaceKernel } from "./kernel";
import { SpaceKernels } from "./kernels";
import { codeCells } from "./runs";

async function report(verb: string, done: Rewound): Promise<void> {
  const [cells, files] = [done.cells?.length ?? 0, done.files?.length ?? 0];
  const text = `${verb} ${counted(cells, "cell")}, and put back ${counted(files, "file")}.`;
  Notification.success(text, { autoClose: 4000 });
  await showWarnings(done);
}

export function undo(kernel: SpaceKernel): Promise<void> {
  return reportingFailure("Could not undo the cell", async () => {
    const [step] = (await kernel.api.timeline()).steps;
    if (step?.snapshot && step.cells.length > 1) {
      const { button } = await showDialog({
        title: `Undo ${step.cells.length} cells?`,
        body: listed(
          "They ran with no pause between them, so they go back together:",
          step.cells.map((cell) => cell.line),
        ),
        buttons: [Dialog.cancelButton(), Dialog.okButton({ label: "Undo" })],
      });
      if (!button.accept) {
        return;
      }
    }
    await report("Undid", await kernel.perform("Undoing", (api) => api.undo()));
  });
}

export function redo(kernel: SpaceKernel): Promise<void> {
  return reportingFailure("Could not redo the cell", async () => {
    await report("Redid", await kernel.perform("Redoing", (api) => api.redo()));
  });
}

export function markForgottenCells(notebooks: INotebookTracker, kernels: SpaceKernels): void {
  function mark(notebook: NotebookPanel): void {
    const forgotten = kernels.of(notebook)?.past.value?.forgotten;
    if (!forgotten && kernels.of(notebook)) {
      return; // the marks stay while the server is away
    }
    const ids = new Set(forgotten?.map((run) => run.id));
    for (const cell of codeCells(notebook)) {
      const isRunning = cell.model.executionState === "running";
      cell.toggleClass("sk-mod-undone", ids.has(cell.model.id) && !isRunning);
    }
  }
  kernels.changed.connect(() => notebooks.forEach(mark));
  notebooks.widgetAdded.connect((_, notebook) => {
    notebook.content.modelContentChanged.connect(() => mark(notebook));
  });

  const kernelOf = (content: unknown) =>
    kernels.of(notebooks.find((each) => each.content === content) ?? null);
  NotebookActions.executionScheduled.connect((_, { notebook, cell }) => {
    const past = kernelOf(notebook)?.past.value;
    if (past && kernelOf(notebook)?.description.value?.undo) {
      past.forgotten = past.forgotten.filter((run) => run.id !== cell.model.id);
      cell.removeClass("sk-mod-undone");
      setTimeout(() => void kernelOf(notebook)?.past.refresh(), 1000); // a long cell can be undone
    }
  });
  NotebookActions.executed.connect((_, { notebook }) => {
    const kernel = kernelOf(notebook);
    kernel?.changes.clear();
    if (kernel?.description.value?.undo) {
      void kernel.past.refresh();
    }
  });
}
