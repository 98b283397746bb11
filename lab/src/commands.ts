/** The commands behind the toolbar, the Kernel menu and the palette. */

import { JupyterFrontEnd } from "@jupyterlab/application";
import { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";

import * as actions from "./actions";
import { State } from "./api";
import { shareAnother } from "./folders";
import { SpaceKernel } from "./kernel";
import { SpaceKernels } from "./kernels";
import { openAnother } from "./ports";

export const Commands = {
  suspend: "space-kernels:suspend",
  resume: "space-kernels:resume",
  checkpoint: "space-kernels:checkpoint",
  fork: "space-kernels:fork",
  share: "space-kernels:share",
  openPort: "space-kernels:open-port",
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
  { commands, shell }: JupyterFrontEnd,
  notebooks: INotebookTracker,
  kernels: SpaceKernels,
): void {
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
}
