/** What a user can do to a kernel: the question, the request, and the report of its outcome. */

import {
  Dialog,
  InputDialog,
  Notification,
  showDialog,
  showErrorMessage,
} from "@jupyterlab/apputils";
import { NotebookPanel } from "@jupyterlab/notebook";
import { CommandRegistry } from "@lumino/commands";

import { Snapshot } from "./api";
import { mention, nextCheckpointName } from "./format";
import { SpaceKernel } from "./kernel";

/** A dialog, since a notification cuts off a long message, and with it the fix. */
export async function reportingFailure(title: string, work: () => Promise<unknown>): Promise<void> {
  try {
    await work();
  } catch (error) {
    await showErrorMessage(title, (error as Error).message);
  }
}

export async function confirm(
  title: string,
  body: string,
  accept: Dialog.IButton,
): Promise<boolean> {
  const { button } = await showDialog({ title, body, buttons: [Dialog.cancelButton(), accept] });
  return button.accept;
}

export function suspend(kernel: SpaceKernel): Promise<void> {
  return reportingFailure("Could not suspend the kernel", () =>
    kernel.perform("Suspending", (api) => api.suspend()),
  );
}

export function resume(kernel: SpaceKernel): Promise<void> {
  return reportingFailure("Could not resume the kernel", () =>
    kernel.perform("Resuming", (api) => api.resume()),
  );
}

export async function checkpoint(kernel: SpaceKernel): Promise<void> {
  // It always gets a name, since snapshots without one are thinned out.
  const suggestion = nextCheckpointName(kernel.snapshots.value ?? []);
  const { value } = await InputDialog.getText({
    title: "Checkpoint the kernel",
    label: "Name",
    text: suggestion,
    okLabel: "Checkpoint",
  });
  if (value === null) {
    return;
  }
  const name = value.trim() || suggestion;
  await reportingFailure("Could not checkpoint the kernel", async () => {
    await kernel.perform("Checkpointing", (api) => api.checkpoint(name));
    Notification.success(`Saved the kernel as “${name}”.`, { autoClose: 3000 });
  });
}

export async function rollBack(kernel: SpaceKernel, snapshot: Snapshot): Promise<void> {
  const explanation =
    `The kernel returns to ${mention(snapshot)}. Its present state is saved first, so you can ` +
    "undo this. The notebook and the files in its folder stay as they are.";
  if (
    !(await confirm("Roll back the kernel?", explanation, Dialog.okButton({ label: "Roll back" })))
  ) {
    return;
  }
  const returnTo = (id: string) => kernel.perform("Rolling back", (api) => api.rollback(id));
  await reportingFailure("Could not roll back the kernel", async () => {
    const { undo } = await returnTo(snapshot.id);
    const callback = () => reportingFailure("Could not undo the rollback", () => returnTo(undo));
    Notification.success(`Rolled back to ${mention(snapshot)}.`, {
      autoClose: 10000,
      actions: [{ label: "Undo", callback }],
    });
  });
}

/** Without a snapshot, it forks the present. */
export function fork(
  kernel: SpaceKernel,
  { context }: NotebookPanel,
  commands: CommandRegistry,
  snapshot?: Snapshot,
): Promise<void> {
  return reportingFailure("Could not fork the kernel", async () => {
    const { path } = await kernel.perform("Forking", async (api) => {
      if (context.model.dirty && context.contentsModel?.writable) {
        await context.save(); // the server copies the file
      }
      return api.fork(snapshot?.id);
    });
    await commands.execute("docmanager:open", { path, factory: "Notebook" });
  });
}

export async function allow(kernel: SpaceKernel, rule: string): Promise<void> {
  // The guest decides what is listed and in which order, so a click alone must not open anything.
  const explanation = `Any code in this kernel will be able to reach, and send your data to: ${rule}`;
  if (
    !(await confirm("Allow this connection?", explanation, Dialog.warnButton({ label: "Allow" })))
  ) {
    return;
  }
  await reportingFailure("Could not allow the connection", async () => {
    await kernel.perform("Allowing", (api) => api.allow(rule));
    Notification.success(`Allowed ${rule}. Run the cell again.`, { autoClose: 5000 });
  });
}
