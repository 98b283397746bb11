/** A draft's changes, to read and to apply. */

import { Dialog, Notification, showDialog } from "@jupyterlab/apputils";
import * as React from "react";

import { listed, reportingFailure } from "./actions";
import { Change } from "./api";
import { counted, plainly } from "./format";
import { SpaceKernel } from "./kernel";
import { Action, Loaded } from "./list";

const MOST_ROWS = 1000;

/** Only the paths that the user has seen, as the kernel may have changed others since. */
async function apply(kernel: SpaceKernel, changes: Change[]): Promise<void> {
  const { button } = await showDialog({
    title: `Apply ${counted(changes.length, "change")} to your folder?`,
    body: listed(
      "Undo does not take this back.",
      changes.map((it) => `${it.kind}: ${it.path}`),
    ),
    buttons: [Dialog.cancelButton(), Dialog.warnButton({ label: "Apply" })],
  });
  if (!button.accept) {
    return;
  }
  await reportingFailure("Could not apply the draft", async () => {
    const paths = changes.map((it) => it.path);
    const { refused, kept } = await kernel.perform("Applying", (api) => api.apply(paths));
    await kernel.changes.refresh();
    const reasons = Object.entries(refused).map(([path, why]) => `${path}: ${why}`);
    reasons.push(...kept.map((path) => `${path}: a hidden name or a link, which only kernels see`));
    if (reasons.length === 0) {
      Notification.success(`Applied ${counted(paths.length, "change")}.`, { autoClose: 4000 });
      return;
    }
    const body = listed("Your own programs do not see these changes:", reasons);
    await showDialog({ title: "Not all was applied", body, buttons: [Dialog.okButton()] });
  });
}

function Row({ kernel, change }: { kernel: SpaceKernel; change: Change }): React.ReactElement {
  const path = plainly(change.path);
  const lines = change.diff?.split("\n").slice(2, -1) ?? [];
  return (
    <li className="sk-Row">
      <span className="sk-Row-text sk-Row-title sk-mod-code">{path}</span>
      <span className="sk-Row-detail">{change.kind}</span>
      <Action kernel={kernel} label="Apply" object={path} run={() => apply(kernel, [change])} />
      {change.conflict && <p className="sk-Row-detail">The host has changed it since.</p>}
      {lines.length > 0 && (
        <pre className="sk-Diff" tabIndex={0}>
          {lines.map((line, index) => (
            <div key={index} data-sign={line[0]}>
              {line.replace(/\S+|[^\S \t]/g, plainly)}
            </div>
          ))}
        </pre>
      )}
    </li>
  );
}

export function Draft({ kernel }: { kernel: SpaceKernel }): React.ReactElement {
  const shown = kernel.changes.value?.slice(0, MOST_ROWS) ?? [];
  return (
    <>
      <div className="sk-Row">
        <span className="sk-Row-text sk-Row-detail">
          The kernel's writes stay with it until you apply them.
        </span>
        <Action
          kernel={kernel}
          label="Show"
          object="the draft's changes"
          run={() => kernel.changes.refresh()}
        />
        {shown.length > 0 && (
          <Action
            kernel={kernel}
            label="Apply all"
            object="of these changes"
            run={() => apply(kernel, shown)}
          />
        )}
      </div>
      <Loaded remote={kernel.changes}>
        {(changes) => (
          <>
            <ul className="sk-List" aria-label="Changes">
              {shown.map((change) => (
                <Row key={change.path} kernel={kernel} change={change} />
              ))}
            </ul>
            {changes.length === 0 && <p className="sk-Note">No changes.</p>}
            {changes.length > shown.length && (
              <p className="sk-Note">
                {counted(changes.length - shown.length, "more change")} will show once these are
                applied.
              </p>
            )}
          </>
        )}
      </Loaded>
    </>
  );
}
