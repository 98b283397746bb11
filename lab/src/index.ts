import { ILayoutRestorer, JupyterFrontEndPlugin } from "@jupyterlab/application";
import { ICommandPalette, IToolbarWidgetRegistry } from "@jupyterlab/apputils";
import { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";

import { SecretsApi, SnapshotsApi } from "./api";
import { addKernelCommands, Commands } from "./commands";
import { subscribe } from "./events";
import { offerToShare } from "./folders";
import { SpaceKernels } from "./kernels";
import { KernelPanel } from "./panel";
import { MissedRuns } from "./runs";
import { Secrets } from "./secrets";
import { createToolbarItem } from "./toolbar";
import { markForgottenCells } from "./undo";

const plugin: JupyterFrontEndPlugin<void> = {
  id: "space-kernels:plugin",
  description: "Undoes cells, and suspends, checkpoints, rolls back and forks microVM kernels.",
  autoStart: true,
  requires: [INotebookTracker, IToolbarWidgetRegistry],
  optional: [ICommandPalette, ILayoutRestorer],
  activate(
    app,
    notebooks: INotebookTracker,
    toolbars: IToolbarWidgetRegistry,
    palette: ICommandPalette | null,
    restorer: ILayoutRestorer | null,
  ) {
    const { commands, shell, serviceManager } = app;
    const kernels = new SpaceKernels(notebooks, serviceManager);
    subscribe(serviceManager.serverSettings, kernels);
    kernels.folderWanted.connect((_, kernel) => offerToShare(kernel));
    markForgottenCells(notebooks, kernels);
    notebooks.forEach((notebook) => new MissedRuns(notebook, kernels));
    notebooks.widgetAdded.connect((_, notebook) => new MissedRuns(notebook, kernels));

    const secrets = new Secrets(new SecretsApi(serviceManager.serverSettings), () =>
      kernels.changed.emit(),
    );
    const panel = new KernelPanel(
      notebooks,
      kernels,
      secrets,
      commands,
      new SnapshotsApi(serviceManager.serverSettings),
    );
    shell.add(panel, "right", { rank: 200 });
    restorer?.add(panel, panel.id);

    addKernelCommands(app, notebooks, kernels);
    commands.addCommand(Commands.setSecret, {
      label: "Set Kernel Secret…",
      caption: "Store a credential that kernels use but never hold",
      execute: () => secrets.set(),
    });
    commands.addCommand(Commands.showPanel, {
      label: "Show Kernel Snapshots and Network",
      execute: () => shell.activateById(panel.id),
    });
    for (const command of Object.values(Commands)) {
      palette?.addItem({ command, category: "Kernel Operations" });
    }
    toolbars.addFactory<NotebookPanel>("Notebook", "spaceKernel", (notebook) =>
      createToolbarItem(notebook, kernels, commands),
    );
  },
};

export default plugin;
