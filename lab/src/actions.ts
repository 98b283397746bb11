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
import { Widget } from "@lumino/widgets";

import { Rewound, Snapshot, SnapshotsApi } from "./api";
import { mention, nextCheckpointName, plainly } from "./format";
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

/** Whether to interrupt a cell that was running in a snapshot. Null if the user cancels. */
export async function askAboutCell(isBusy: boolean): Promise<boolean | null> {
  if (!isBusy) {
    return false;
  }
  const { button } = await showDialog({
    title: "A cell is running in that snapshot",
    body:
      "If it carries on, it repeats all that it did from there, its writes to your files too, " +
      "and its output may not show.",
    buttons: [
      Dialog.cancelButton(),
      Dialog.warnButton({ label: "Let it run" }),
      Dialog.okButton({ label: "Interrupt it", actions: ["interrupt"] }),
    ],
  });
  return button.accept ? button.actions.includes("interrupt") : null;
}

/** A list in a dialog. What a guest has chosen stays text. */
export function listed(introduction: string, lines: string[]): Widget {
  const [body, list] = [new Widget(), document.createElement("ul")];
  for (const line of lines) {
    list.appendChild(document.createElement("li")).textContent = plainly(line);
  }
  body.addClass("sk-Listed");
  body.node.append(introduction, list);
  return body;
}

export async function showWarnings({ warnings = [] }: Rewound): Promise<void> {
  if (warnings.length > 0) {
    const body = listed("The kernel has gone back, but:", warnings);
    await showDialog({ title: "Not all is as it was", body, buttons: [Dialog.okButton()] });
  }
}

/** `what` names the snapshot, for use in a sentence. */
export async function rollBack(kernel: SpaceKernel, snapshot: string, what: string): Promise<void> {
  const hasHistory = kernel.description.value?.undo;
  const { button, isChecked } = await showDialog({
    title: "Roll back the kernel?",
    body:
      `The kernel returns to ${what}. Its present state is saved first, so you can undo this. ` +
      `The notebook ${hasHistory ? "stays as it is" : "and its folder stay as they are"}.`,
    checkbox: hasHistory ? { label: "Also put back the files that it has changed" } : undefined,
    buttons: [Dialog.cancelButton(), Dialog.okButton({ label: "Roll back" })],
  });
  if (!button.accept) {
    return;
  }
  const returnTo = (id: string, interrupt: boolean) =>
    kernel.perform("Rolling back", (api) => api.rollback(id, Boolean(isChecked), interrupt));
  await reportingFailure("Could not roll back the kernel", async () => {
    const interrupt = await askAboutCell(await kernel.api.store.wasBusy(snapshot));
    if (interrupt === null) {
      return;
    }
    const done = await returnTo(snapshot, interrupt);
    const undo = async () => showWarnings(await returnTo(done.undo, false));
    Notification.success(`Rolled back to ${what}.`, {
      autoClose: 10000,
      actions: [
        { label: "Undo", callback: () => reportingFailure("Could not undo the rollback", undo) },
      ],
    });
    await showWarnings(done);
  });
}

/** Without a snapshot, it forks the present. */
export function fork(
  kernel: SpaceKernel,
  { context }: NotebookPanel,
  commands: CommandRegistry,
  snapshot?: string,
): Promise<void> {
  return reportingFailure("Could not fork the kernel", async () => {
    const { api } = kernel;
    const isBusy = snapshot ? await api.store.wasBusy(snapshot) : (await api.describe()).busy;
    const interrupt = await askAboutCell(isBusy);
    if (interrupt === null) {
      return;
    }
    const { path } = await kernel.perform("Forking", async () => {
      if (context.model.dirty && context.contentsModel?.writable) {
        await context.save(); // the server copies the file
      }
      return api.fork(snapshot, interrupt);
    });
    await commands.execute("docmanager:open", { path, factory: "Notebook" });
  });
}

export async function rename(store: SnapshotsApi, snapshot: Snapshot): Promise<void> {
  const options = { label: "Name", text: snapshot.name ?? "", okLabel: "Rename" };
  const { value } = await InputDialog.getText({ title: "Rename the snapshot", ...options });
  if (value !== null && value !== snapshot.name) {
    await reportingFailure("Could not rename the snapshot", () => store.rename(snapshot.id, value));
  }
}

export async function remove(store: SnapshotsApi, snapshot: Snapshot): Promise<void> {
  const explanation = `No kernel will be able to return to ${mention(snapshot)}.`;
  if (await confirm("Delete the snapshot?", explanation, Dialog.warnButton({ label: "Delete" }))) {
    await reportingFailure("Could not delete the snapshot", () => store.remove(snapshot.id));
  }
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
