/** The folders that a kernel sees, those that it has tried to use, and sharing one. */

import { Dialog, Notification, showDialog } from "@jupyterlab/apputils";
import * as React from "react";

import { reportingFailure } from "./actions";
import { Folder } from "./api";
import { ask } from "./form";
import { plainly } from "./format";
import { SpaceKernel } from "./kernel";
import { Action, Loaded } from "./list";

const rights = (write: boolean) => (write ? "read and write" : "read");
let offer: string | null = null; // one at a time, since a guest can ask without end

function withdrawOffer(): void {
  if (offer) {
    Notification.dismiss(offer);
  }
}

function share(kernel: SpaceKernel, folder: string, write: boolean): Promise<void> {
  return reportingFailure("Could not share the folder", async () => {
    const { path } = await kernel.perform("Sharing", (api) => api.share(folder, write));
    withdrawOffer();
    Notification.success(`The kernel can now ${rights(write)} ${plainly(path)}`, {
      autoClose: 5000,
    });
  });
}

/** The guest chose the folder, so neither a click alone nor a stray Enter may open it. */
async function shareWanted(kernel: SpaceKernel, { path, write }: Folder): Promise<void> {
  const { button } = await showDialog({
    title: `Let the kernel ${rights(write)} this folder?`,
    body: (
      <div className="sk-Form">
        <code>{plainly(path)}</code>
        <p>
          Code in the kernel asked for it. Any code there will be able to{" "}
          {write ? "read, change and delete" : "read"} the files in it, and in the folders below it.
        </p>
      </div>
    ),
    buttons: [Dialog.cancelButton(), Dialog.warnButton({ label: "Share" })],
    defaultButton: 0,
  });
  if (button.accept) {
    await share(kernel, path, write);
  }
}

export async function shareAnother(kernel: SpaceKernel): Promise<void> {
  const [folder, write] =
    (await ask(
      "Share a folder with the kernel",
      { Folder: { required: true }, "Let it write there too": { type: "checkbox" } },
      "A relative path starts from the top of the file browser.",
      "Share",
    )) ?? [];
  if (folder && write) {
    await share(kernel, folder.value, write.checked);
  }
}

/** Goes with the notice under the cell. It leaves the path to the dialog, which shows it whole. */
export function offerToShare(kernel: SpaceKernel): void {
  const folder = kernel.folders.value?.at(-1);
  if (folder && !folder.shared && !folder.refusal) {
    withdrawOffer();
    const message = `A kernel tried to ${folder.write ? "write in" : "read"} a folder that is not open to it.`;
    const actions = [{ label: "Share…", callback: () => void shareWanted(kernel, folder) }];
    offer = Notification.info(message, { autoClose: 15000, actions });
  }
}

export function Folders({ kernel }: { kernel: SpaceKernel }): React.ReactElement {
  const row = (folder: Folder) => (
    <li key={JSON.stringify(folder)} className="sk-Row">
      <div className="sk-Row-text">
        <div className="sk-Row-title sk-mod-code">{plainly(folder.path)}</div>
        <div className="sk-Row-detail">
          {folder.shared
            ? `The kernel can ${rights(folder.write)} it.`
            : `The kernel tried to ${folder.write ? "write" : "read"} here.`}
        </div>
        {folder.refusal && <div className="sk-Row-detail">{plainly(folder.refusal)}</div>}
      </div>
      {!folder.shared && !folder.refusal && (
        <Action
          kernel={kernel}
          label="Share"
          object={plainly(folder.path)}
          run={() => shareWanted(kernel, folder)}
        />
      )}
    </li>
  );
  return (
    <Loaded remote={kernel.folders}>
      {(folders) => (
        <>
          <ul className="sk-List" aria-label="Folders, newest first">
            {folders.map(row).reverse()}
          </ul>
          <div className="sk-Note">
            <Action
              kernel={kernel}
              label="Share another…"
              object="folder"
              run={() => shareAnother(kernel)}
            />
          </div>
        </>
      )}
    </Loaded>
  );
}
