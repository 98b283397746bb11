/** The kernel's state and its buttons, in a notebook's toolbar. */

import { NotebookPanel } from "@jupyterlab/notebook";
import { Button, LabIcon } from "@jupyterlab/ui-components";
import { CommandRegistry } from "@lumino/commands";
import { Widget } from "@lumino/widgets";
import * as React from "react";

import { Commands } from "./commands";
import { checkpointIcon, resumeIcon, suspendIcon } from "./icons";
import { SpaceKernel } from "./kernel";
import { SpaceKernels } from "./kernels";
import { Status } from "./status";
import { KernelView } from "./view";

interface Props {
  kernel: SpaceKernel;
  notebook: NotebookPanel;
  commands: CommandRegistry;
}

function Controls({ kernel, notebook, commands }: Props): React.ReactElement {
  const args = { notebook: notebook.id };
  // Not `disabled`: the toolbar would lose its place when the focused button is used.
  const button = (id: string, icon: LabIcon) => (
    <Button
      minimal
      title={commands.caption(id)}
      aria-label={commands.label(id)}
      aria-disabled={!commands.isEnabled(id, args)}
      onClick={() => void commands.execute(id, args)}
    >
      <icon.react tag={null} />
    </Button>
  );
  return (
    <div className="sk-Controls" role="group" aria-label="MicroVM kernel">
      <Button
        minimal
        className="sk-Controls-state"
        title={kernel.description.error ?? "Show snapshots and blocked connections"}
        aria-live="polite"
        onClick={() => void commands.execute(Commands.showPanel)}
      >
        <Status kernel={kernel} />
      </Button>
      {button(Commands.suspend, suspendIcon)}
      {button(Commands.resume, resumeIcon)}
      {button(Commands.checkpoint, checkpointIcon)}
    </div>
  );
}

export function createToolbarItem(
  notebook: NotebookPanel,
  kernels: SpaceKernels,
  commands: CommandRegistry,
): Widget {
  return new KernelView(kernels, () => {
    const kernel = kernels.of(notebook);
    return kernel && <Controls kernel={kernel} notebook={notebook} commands={commands} />;
  });
}
