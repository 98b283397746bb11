/** The commands behind the toolbar, the Kernel menu and the palette. */

import { JupyterFrontEnd } from "@jupyterlab/application";
import { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import { LabIcon } from "@jupyterlab/ui-components";

import * as actions from "./actions";
import { Past, State } from "./api";
import { shareAnother } from "./folders";
import { redoIcon, undoIcon } from "./icons";
import { SpaceKernel } from "./kernel";
import { SpaceKernels } from "./kernels";
import { openAnother } from "./ports";
import { openTerminal } from "./terminal";
import { redo, undo } from "./undo";

export const Commands = {
  undo: "space-kernels:undo",
  redo: "space-kernels:redo",
  suspend: "space-kernels:suspend",
  resume: "space-kernels:resume",
  checkpoint: "space-kernels:checkpoint",
  fork: "space-kernels:fork",
  share: "space-kernels:share",
  openPort: "space-kernels:open-port",
  openTerminal: "space-kernels:open-terminal",
  setSecret: "space-kernels:set-secret",
  showPanel: "space-kernels:show-panel",
};

interface KernelCommand {
  label: string;
  caption: string;
  pointlessWhen?: State;
  run(kernel: SpaceKernel, notebook: NotebookPanel): Promise<void>;
}

/** Each acts on the notebook whose widget id is the argument `notebook`, or else the active one. */
export function addKernelCommands(
  app: JupyterFrontEnd,
  notebooks: INotebookTracker,
  kernels: SpaceKernels,
): void {
  const { commands, shell } = app;

  function add(id: string, { label, caption, pointlessWhen, run }: KernelCommand): void {
    function target(widgetId: unknown = shell.currentWidget?.id) {
      const notebook = notebooks.find((each) => each.id === widgetId) ?? null;
      const kernel = kernels.of(notebook);
      const state = kernel?.description.value?.state;
      // An exited kernel can only be restarted, or rolled back in the panel.
      const applies = kernel?.isReady && state !== pointlessWhen && state !== "exited";
      return notebook && kernel && applies ? { kernel, notebook } : null;
    }
    commands.addCommand(id, {
      label,
      caption,
      isEnabled: (args) => target(args.notebook) !== null,
      execute: (args) => {
        const found = target(args.notebook);
        return found && run(found.kernel, found.notebook);
      },
    });
    kernels.changed.connect(() => commands.notifyCommandChanged(id));
  }

  /** These also serve a kernel that a cell has killed, and show in the cell's toolbar. */
  function addUndo(
    id: string,
    label: string,
    icon: LabIcon,
    run: typeof undo,
    applies: (past: Past) => boolean,
  ): void {
    const current = () =>
      kernels.of(notebooks.find((each) => each === shell.currentWidget) ?? null);
    const target = (kernel = current()) =>
      kernel?.isReady && kernel.past.value && applies(kernel.past.value) ? kernel : null;
    commands.addCommand(id, {
      label,
      caption: `${label}, with its variables and files`,
      icon: (args) => (args.toolbar ? icon : undefined),
      isVisible: (args) => !args.toolbar || Boolean(current()?.description.value?.undo),
      isEnabled: () => target() !== null,
      execute: () => {
        const kernel = target();
        return kernel && run(kernel);
      },
    });
    kernels.changed.connect(() => commands.notifyCommandChanged(id));
  }

  addUndo(Commands.undo, "Undo Cell Execution", undoIcon, undo, (past) => past.steps.length > 0);
  addUndo(Commands.redo, "Redo Cell Execution", redoIcon, redo, (past) => past.can_redo);
  add(Commands.suspend, {
    label: "Suspend Kernel",
    caption: "Suspend the kernel: keep its state and free its memory",
    pointlessWhen: "suspended",
    run: actions.suspend,
  });
  add(Commands.resume, {
    label: "Resume Kernel",
    caption: "Resume the kernel",
    pointlessWhen: "running",
    run: actions.resume,
  });
  add(Commands.checkpoint, {
    label: "Checkpoint Kernel…",
    caption: "Checkpoint the kernel, to roll back to later",
    run: actions.checkpoint,
  });
  add(Commands.fork, {
    label: "Fork Kernel into New Notebook",
    caption: "Open a copy of this notebook on a copy of its kernel",
    run: (kernel, notebook) => actions.fork(kernel, notebook, commands),
  });
  add(Commands.share, {
    label: "Share Folder with Kernel…",
    caption: "Let the kernel see one more folder",
    run: shareAnother,
  });
  add(Commands.openPort, {
    label: "Open Kernel Port…",
    caption: "Show a web server that runs in the kernel, in a new tab",
    run: openAnother,
  });
  add(Commands.openTerminal, {
    label: "Open Terminal in Kernel",
    caption: "Open a shell inside the kernel's VM",
    run: (_, notebook) => openTerminal(app, notebook),
  });
}
