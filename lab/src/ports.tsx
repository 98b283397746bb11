/** Opening a web server that runs in the kernel, such as a dashboard. */

import { Notification } from "@jupyterlab/apputils";
import * as React from "react";

import { reportingFailure } from "./actions";
import { ask } from "./form";
import { SpaceKernel } from "./kernel";
import { Action } from "./list";

const USUAL = "Dash uses 8050, Gradio 7860, Streamlit 8501 and TensorBoard 6006.";

function open(kernel: SpaceKernel, port: number): Promise<void> {
  return reportingFailure("Could not open the port", async () => {
    const { page } = await kernel.perform("Opening", async (api) => {
      const opened = await api.openPort(port);
      kernel.ports.add(port);
      return opened;
    });
    const callback = () => Boolean(window.open(page, "_blank"));
    // A browser allows a new tab only just after a click.
    if (!callback()) {
      const actions = [{ label: "Open", callback }];
      Notification.info(`Port ${port} is ready.`, { autoClose: false, actions });
    }
  });
}

export async function openAnother(kernel: SpaceKernel): Promise<void> {
  const fields = { Port: { type: "number", required: true, min: "1", max: "65535" } };
  const [port] = (await ask("Open a port of the kernel", fields, USUAL, "Open")) ?? [];
  if (port) {
    await open(kernel, port.valueAsNumber);
  }
}

export function Ports({ kernel }: { kernel: SpaceKernel }): React.ReactElement {
  const row = (port: number) => (
    <li key={port} className="sk-Row">
      <div className="sk-Row-text sk-Row-title sk-mod-code">{port}</div>
      <Action kernel={kernel} label="Open" object={`${port}`} run={() => open(kernel, port)} />
    </li>
  );
  return (
    <div className="sk-Loaded">
      <ul className="sk-List" aria-label="Ports">
        {[...kernel.ports].map(row)}
      </ul>
      <div className="sk-Note">
        <Action
          kernel={kernel}
          label="Open a port…"
          object="in a new tab"
          run={() => openAnother(kernel)}
        />
      </div>
    </div>
  );
}
